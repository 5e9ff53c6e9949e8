"""Keeping the pool fed with the jobs of one agent after another."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from mpsampler.data.multi_agent import AnyBatch, env_steps_of
from mpsampler.ipc.system import host
from mpsampler.rollout.compare.evaluation import Evaluation, Job
from mpsampler.rollout.compare.pool import JobPool
from mpsampler.samplers.progress import Progress

_QUEUED = 2  # jobs for each worker, so that it has one to start while results are being stored
_HELD = 6  # counting the finished ones, whose batches wait in memory for an earlier job


def run_evaluations(evaluations: Sequence[Evaluation], pool: JobPool) -> None:
    """Each gets its batches in order. Agents are loaded only as their turn comes near."""
    jobs = ((evaluation, job) for evaluation in evaluations for job in evaluation.jobs())
    queues: dict[Evaluation, deque[tuple[Job, Future[AnyBatch]]]] = {}
    progress, steps = Progress(None, None), 0
    try:
        while True:
            held = [future for queue in queues.values() for _, future in queue]
            running = [future for future in held if not future.done()]
            has_room = len(running) < _QUEUED * pool.workers and len(held) < _HELD * pool.workers
            if has_room and (following := next(jobs, None)):
                evaluation, job = following
                future = pool.submit(job.policy, job.setup, job.episodes)
                queues.setdefault(evaluation, deque()).append((job, future))
            elif not held:
                return
            elif ready := [
                evaluation for evaluation, queue in queues.items() if queue[0][1].done()
            ]:
                evaluation = ready[0]
                job, future = queues[evaluation].popleft()
                evaluation.take(job, future)
                if evaluation.failed:
                    for _, unwanted in queues[evaluation]:
                        unwanted.cancel()
                elif future.exception() is None:
                    steps += env_steps_of(future.result())
                    progress.show(steps)
                if evaluation.failed or not queues[evaluation]:
                    del queues[evaluation]
            else:
                wait(running, host.LONGEST_WAIT, FIRST_COMPLETED)
    finally:
        progress.close()
        for evaluation in evaluations:
            evaluation.close()
