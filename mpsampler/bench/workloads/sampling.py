"""mpsampler as a contender, driven as a learner would drive it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mpsampler as mps
from mpsampler.bench.harness.runner import Runner, Window
from mpsampler.bench.harness.task import Task
from mpsampler.data.multi_agent import env_steps_of

__all__ = [
    "CountedSampling",
    "Learning",
    "ParentInference",
    "Sampling",
    "SamplingWithoutUpdates",
    "Streaming",
]

_PHASES = ("env", "policy", "update", "transport", "idle")


class Sampling(Runner):
    """Calls ``obtain_samples`` with new parameters, holding each batch until the next arrives."""

    def __init__(
        self,
        task: Task,
        *,
        fragments: bool = True,
        vector_env: Callable[..., Any] | None = None,
        sampler_class: type[mps.Sampler] = mps.MultiprocessingSampler,
        **options: Any,
    ) -> None:
        self._steps, self._workers = task.steps, task.workers
        self._policy: Any = task.make_policy()
        envs: Any = task.env if task.vectorized else vector_env
        if envs is None:
            envs = [task.env_of(worker) for worker in range(task.workers)]
            options["n_envs"] = task.envs_per_worker
        if fragments:
            options["worker_class"] = mps.FragmentWorker
        created = time.perf_counter()
        self._sampler = sampler_class(self._policy, envs, n_workers=task.workers, seed=0, **options)
        self._startup = time.perf_counter() - created

    def collect(self) -> int:
        has_parameters = hasattr(self._policy, "get_param_values")
        return self._obtain(self._policy.get_param_values() if has_parameters else None)

    def _obtain(self, params: Any) -> int:
        self._batch = self._sampler.obtain_samples(0, self._steps, params)
        return env_steps_of(self._batch)

    def split(self) -> dict[str, float]:
        stats = self._sampler.stats
        return {phase: getattr(stats, phase) / stats.wall for phase in _PHASES}

    def details(self) -> dict[str, float]:
        stats = self._sampler.stats
        return {
            "startup_seconds": self._startup,
            "batch_bytes": self._batch.nbytes,
            "messages": stats.messages,
            "queue_bytes": stats.queue_bytes,
            "segments_allocated": stats.segments_allocated,
        }


class ParentInference(Sampling):
    """Lets the caller's own policy act, which needs no update."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, inference="parent")

    def collect(self) -> int:
        return self._obtain(None)


class SamplingWithoutUpdates(Sampling):
    """Sends ``None`` in every call, after one real update if ``update_first``."""

    def __init__(self, task: Task, *, update_first: bool) -> None:
        super().__init__(task)
        if update_first:
            super().collect()

    def collect(self) -> int:
        return self._obtain(None)


class CountedSampling(Sampling):
    """Checks the steps received against the envs' own ``steps_taken``."""

    _received = 0

    def collect(self) -> int:
        steps = super().collect()
        self._received += steps
        return steps

    def details(self) -> dict[str, float]:
        details = super().details()
        details["steps_dropped"] = sum(self._sampler.call("steps_taken")) - self._received
        return details


class Streaming(Sampling):
    """Reads a stream, and sends new parameters after each batch."""

    def window(self, start: float, seconds: float) -> Window:
        """Add up the workers' rates, as for the limit, each until its first batch past the end.

        The stream opens on the clock, so no batch was collected ahead of the window.
        """
        steps, elapsed = [0] * self._workers, [0.0] * self._workers
        batches, cpu = 0, time.process_time()
        with self._sampler.stream(self._steps, self._policy.get_param_values()) as stream:
            for batch in stream:
                stream.update(self._policy.get_param_values())
                worker = batch.worker_ids[0]
                if elapsed[worker] < seconds:
                    steps[worker] += env_steps_of(batch)
                    elapsed[worker] = time.perf_counter() - start
                    batches += 1
                if min(elapsed) >= seconds:
                    break
            cpu = time.process_time() - cpu
            stream.drain()
        rate = sum(count / taken for count, taken in zip(steps, elapsed, strict=True))
        return Window(sum(steps), batches, sum(steps) / rate, cpu)


class Learning(Sampling):
    """Samples beside a learner that waits as long as sampling takes, as one on a GPU does."""

    def __init__(self, task: Task, *, overlap: bool) -> None:
        super().__init__(task)
        self._overlap = overlap
        self._wait = 0.0

    def prepare(self) -> None:
        # The machine's speed drifts, and the comparison holds only while the two times are equal.
        times = []
        for _ in range(3):
            start = time.perf_counter()
            super().collect()
            times.append(time.perf_counter() - start)
        self._wait = statistics.median(times)

    def window(self, start: float, seconds: float) -> Window:
        """Also notes the gain over a loop that would sample and then learn, each for the wait.

        Every call lasts at least the wait, so the gain is at most 2. A ratio to another runner
        has no such bound: that one has a wait of its own, and its workers start each call from
        cores that have been idle.
        """
        window = super().window(start, seconds)
        gain = 2 * self._wait * window.calls / window.seconds
        return replace(window, details={**window.details, "gain": gain})

    def collect(self) -> int:
        if not self._overlap:
            steps = super().collect()
            time.sleep(self._wait)
            return steps
        # Each request is taken within its own turn, so none runs on after the window.
        future = self._sampler.submit(self._steps, self._policy.get_param_values())
        time.sleep(self._wait)
        self._batch = future.result()
        return len(self._batch.rewards)
