"""Keeping the pool fed with the jobs of one agent after another."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from mpsampler.common.progress import Progress
from mpsampler.data.multi_agent import AnyBatch, env_steps_of
from mpsampler.rollout.compare.pool import Pool
from mpsampler.rollout.compare.trials import Job, Trial

_QUEUED = 2  # jobs for each worker, so that it has one to start while results are being stored
_HELD = 6  # counting the finished ones, whose batches wait in memory for an earlier job


def run_trials(trials: Sequence[Trial], pool: Pool) -> None:
    """Each trial gets its batches in order. Agents are loaded only as their turn comes near."""
    jobs = ((trial, job) for trial in trials for job in trial.jobs())
    lines: dict[Trial, deque[tuple[Job, Future[AnyBatch]]]] = {}
    progress, steps = Progress(None, None), 0
    try:
        while True:
            held = [future for line in lines.values() for _, future in line]
            running = [future for future in held if not future.done()]
            has_room = len(running) < _QUEUED * pool.workers and len(held) < _HELD * pool.workers
            if has_room and (following := next(jobs, None)):
                trial, job = following
                future = pool.submit(job.policy, job.stage, job.episodes)
                lines.setdefault(trial, deque()).append((job, future))
            elif not held:
                return
            elif ready := [trial for trial, line in lines.items() if line[0][1].done()]:
                trial = ready[0]
                job, future = lines[trial].popleft()
                trial.take(job, future)
                if trial.failed:
                    for _, unwanted in lines[trial]:
                        unwanted.cancel()
                elif future.exception() is None:
                    steps += env_steps_of(future.result())
                    progress.show(steps)
                if trial.failed or not lines[trial]:
                    del lines[trial]
            else:
                wait(running, return_when=FIRST_COMPLETED)
    finally:
        progress.close()
        for trial in trials:
            trial.close()
