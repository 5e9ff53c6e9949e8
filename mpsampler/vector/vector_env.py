"""A gymnasium vector env with several envs in each worker process."""

import copy
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypeVar

import gymnasium
import numpy as np
from gymnasium import Space, error
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from mpsampler.data.arguments import one_of, optional_limit, whole_number
from mpsampler.data.fields import duplicate
from mpsampler.data.nest import Array
from mpsampler.ipc.process.keeper import GRACE_SECONDS
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.pool.options import Options
from mpsampler.vector import arguments, env_driver, infos
from mpsampler.vector.action_queue import ActionQueue
from mpsampler.vector.env_workers import EnvWorkers
from mpsampler.vector.transition import Results

T = TypeVar("T")
Step = tuple[Any, Array, Array, Array, dict[str, Any]]


class MultiprocessingVectorEnv(VectorEnv[Any, Any, Array]):
    """Steps gymnasium envs in worker processes, and returns what ``SyncVectorEnv`` would.

    It has the arguments and methods of ``AsyncVectorEnv``. A worker that dies or hangs is rebuilt:
    its envs are truncated at that step, with their last observation, a reward of 0 and
    ``info["worker_restarted"]``. If a step raises or is interrupted, the next one truncates the
    envs that it may have moved in the same way, with ``info["episode_interrupted"]``.

    Args:
        env_fns: A function that builds each env.
        shared_memory: Ignored. Observations are shared whenever their space allows it.
        copy: If False, the observations that are returned are overwritten by later calls.
        context: "fork" stands for ``start_method="fork"``. Other start methods are like "exec".
        daemon: Ignored. Envs may start processes, and none outlives this one.
        worker: Must be None.
        observation_mode: "same", "different" for spaces whose bounds differ, or a pair of the
            batched space and the single space.
        autoreset_mode: When an env whose episode has ended is reset.
        max_concurrency: The most envs that step at once, and so the most workers.
        n_workers: By default, the CPUs that this process may use. Never more than there are envs.
        batch_size: How many envs ``recv`` returns; by default all.
        step_timeout: Seconds after which a step, reset or construction counts as a death.
        max_restarts: How many failures of one worker in a row are survived.
        on_error: With "restart", an exception in an env is treated like its worker's death.
        check_finite: Whether NaN or infinity in observations, actions or rewards is an error.
        threads_per_worker: The thread limit for torch and BLAS in each worker.
        start_method: "exec" starts fresh interpreters. "fork" copies this process, and so can
            pass on objects that cannot be pickled.
        close_timeout: Seconds that a worker has to close its envs before it is killed.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        n_workers: int | None = None,
        batch_size: int | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 3,
        on_error: Literal["raise", "restart"] = "raise",
        check_finite: bool = False,
        threads_per_worker: int = 1,
        start_method: Literal["exec", "fork"] = "exec",
        close_timeout: float = GRACE_SECONDS,
    ) -> None:
        super().__init__()
        if worker is not None:
            raise ValueError("worker= replaces AsyncVectorEnv's loop. Wrap the envs instead.")
        if context is not None:
            one_of("context", context, "fork", "spawn", "forkserver")
        if most := optional_limit("max_concurrency", max_concurrency):
            n_workers = min(most, whole_number("n_workers", n_workers or usable_cpus()))
        options = Options(
            max_restarts,
            on_error,
            step_timeout,
            check_finite=check_finite,
            threads_per_worker=threads_per_worker,
            start_method="fork" if context == "fork" else start_method,
            reseed_generators=False,
            close_timeout=close_timeout,
        )
        self.env_fns = list(env_fns)
        self.num_envs = len(self.env_fns)
        self.batch_size = optional_limit("batch_size", batch_size) or self.num_envs
        if self.batch_size > self.num_envs > 0:
            raise ValueError(f"batch_size is {batch_size}, but there are {self.num_envs} envs.")
        self.copy, self.observation_mode = copy, observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._never_resets = self.autoreset_mode is AutoresetMode.DISABLED
        self._workers = EnvWorkers(self.env_fns, self.autoreset_mode, n_workers, options)
        #: The method whose second half is due, or "recv" while envs are stepped one by one.
        self._waiting: str | None = None
        self._queue = ActionQueue(self._workers)
        self._unreceived: set[int] = set()
        self._was_reset = False
        try:
            descriptions = self._workers.descriptions
            spaces = arguments.observation_spaces(descriptions, observation_mode)
        except BaseException:
            self.close()
            raise
        self.observation_space, self.single_observation_space = spaces
        self.single_action_space = descriptions[0].action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._actions_shape = self.action_space.shape
        self.metadata = {**descriptions[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = descriptions[0].render_mode

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those marked in ``options["reset_mask"]``.

        Args:
            seed: A seed or None for each env, or one number to which each adds its index.
        """
        seeds, every_options = self._check_reset(seed, options)
        with self._workers:
            self._workers.reset(seeds, every_options)
            self._workers.wait()
            return self._take_reset()

    def reset_async(
        self,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """The first half of ``reset``."""
        seeds, every_options = self._check_reset(seed, options)
        with self._workers:
            self._workers.reset(seeds, every_options)
            self._waiting = "reset"

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """The second half of ``reset``. After a ``multiprocessing.TimeoutError``, call it again."""
        return self._wait("reset", timeout, self._take_reset)

    def _check_reset(self, seed: Any, options: Any) -> tuple[dict[int, int | None], dict[int, Any]]:
        seeds, options = arguments.resets(self.num_envs, seed, options)
        self._check_state()
        if len(seeds) < self.num_envs and not self._was_reset:
            raise error.ResetNeeded("Reset all the envs once, before resetting some.")
        if len(seeds) == self.num_envs and self._waiting == "recv":
            with self._workers:
                self._queue.clear()
                self._workers.wait()
                self._workers.drop_results()
                self._workers.pool.backend.wait_for(every_worker=True)
                self._waiting, self._was_reset = None, False
        self._check_idle("reset")
        return seeds, dict.fromkeys(seeds, options)

    def _take_reset(self) -> tuple[Any, dict[str, Any]]:
        observations, _, _, _, info = self._take_step()
        self._was_reset = True
        return observations, info

    def step(self, actions: Any) -> Step:
        """Step every env. Each gets its action as it is given, in the same dtype."""
        workers, each = self._workers, self._check_step(actions)
        with workers:
            workers.step_all(each)
            workers.wait()
            return _as_step(workers.take_all(copied=self.copy))

    def step_async(self, actions: Any) -> None:
        """The first half of ``step``, after which the caller is free until ``step_wait``."""
        each = self._check_step(actions)
        with self._workers:
            self._workers.step_all(each)
            self._waiting = "step"

    def step_wait(self, timeout: float | None = None) -> Step:
        """The second half of ``step``. After a ``multiprocessing.TimeoutError``, call it again."""
        return self._wait("step", timeout, self._take_step)

    def _check_step(self, actions: Any) -> Array | Sequence[Any]:
        if self._waiting or self.closed:
            self._check_idle("step")
        if not self._was_reset:
            raise error.ResetNeeded("Call reset before step.")
        if self._never_resets and (ended := self._workers.seen_ended):
            raise AssertionError(  # as gymnasium's own vector envs do
                f"The episodes of envs {sorted(ended)} have ended, and autoreset is disabled. "
                'Reset them first, with options={"reset_mask": mask}.'
            )
        if type(actions) is np.ndarray and actions.shape == self._actions_shape:
            return actions
        return self._each_action(actions, self.num_envs)

    def _take_step(self) -> Step:
        return _as_step(self._workers.take_all(copied=self.copy))

    def _wait(self, name: str, timeout: float | None, take: Callable[[], T]) -> T:
        self._check_waiting(name)
        with self._workers:
            if self._workers.wait(timeout):
                self._waiting = None
                return take()
        raise multiprocessing.TimeoutError(f"{name}_wait has timed out after {timeout} s.")

    def async_reset(
        self,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Start to reset every env, for use with ``recv`` and ``send``. ``reset`` ends that use."""
        if self._never_resets or "reset_mask" in (options or ()):
            raise ValueError("recv and send need envs that reset themselves, and no reset_mask.")
        self.reset_async(seed, options)
        self._waiting, self._unreceived = "recv", set(range(self.num_envs))
        if self.batch_size < self.num_envs:
            self._workers.prefer_first_ready()

    def recv(self) -> Step:
        """The results of the first ``batch_size`` envs to be ready, named in ``info["env_id"]``."""
        workers, count = self._workers, self.batch_size
        self._check_waiting("recv")
        if len(self._unreceived) < count:
            raise error.NoAsyncCallError(
                f"recv needs {count} envs, but only {len(self._unreceived)} have been started.",
                "recv",
            )
        with workers:
            self._queue.wait_for(count)
            envs, results = workers.take(count)
            self._unreceived.difference_update(envs)
            step = _as_step(results)
            step[4].update(env_id=np.array(envs, np.int32), _env_id=np.array([True] * count))
            return step

    def send(self, actions: Any, env_ids: Sequence[int] | Array) -> None:
        """Start a step of envs that ``recv`` has returned, with an action for each."""
        self._check_waiting("recv")
        envs = arguments.env_ids(self.num_envs, env_ids, self._unreceived)
        each = self._each_action(actions, len(envs))
        each = duplicate(each) if isinstance(each, np.ndarray) else copy.deepcopy(each)
        with self._workers:
            self._unreceived.update(envs)
            self._queue.add(envs, each)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method, or read an attribute, of every env. A rebuilt worker repeats no call."""
        every = self._check_call(name, args, kwargs, while_receiving=True)
        with self._workers:
            self._queue.finish()
            self._workers.start_applying(env_driver.call_or_get, every)
            self._workers.wait()
        return _checked(self._workers.applied())

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """The first half of ``call``."""
        every = self._check_call(name, args, kwargs, while_receiving=False)
        with self._workers:
            self._workers.start_applying(env_driver.call_or_get, every)
            self._waiting = "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The second half of ``call``. After a ``multiprocessing.TimeoutError``, call it again."""
        return _checked(self._wait("call", timeout, self._workers.applied))

    def _check_call(self, name: str, *arguments: Any, while_receiving: bool) -> dict[int, Any]:
        if name in ("reset", "step", "close"):
            raise ValueError(f"Use the vector env's own {name}, which keeps track of its envs.")
        self._check_idle("call", while_receiving=while_receiving)
        return dict.fromkeys(range(self.num_envs), (name, *arguments))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute of every env."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env, for good: a rebuilt worker sets it again.

        Args:
            values: A list or tuple with a value for each env, or one value for all.
        """
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"Got {len(values)} values of {name!r} for {self.num_envs} envs.")
        self._check_idle("set_attr", while_receiving=True)
        with self._workers:
            self._queue.finish()
            self._workers.set_attribute(name, dict(enumerate(values)))

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self.call("render")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]  # read-only, as in gymnasium's own vector envs
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def restarts(self) -> int:
        """How many times a worker has been rebuilt."""
        return self._workers.pool.restarts

    @property
    def worker_pids(self) -> list[int | None]:
        """Each worker's process id, or None while it is not running."""
        return self._workers.pool.pids

    def close_extras(self, **kwargs: Any) -> None:
        """Close the envs and end the workers. It takes about ``close_timeout`` at most."""
        if hasattr(self, "_workers"):
            self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each_action(self, actions: Any, count: int) -> Array | Sequence[Any]:
        plain = type(actions) is np.ndarray and self.action_space.shape is not None
        each = actions if plain and actions.ndim else list(iterate(self.action_space, actions))
        if len(each) != count:
            raise ValueError(f"Got {len(each)} actions for {count} envs.")
        return each

    def _check_state(self) -> None:
        if self.closed:
            raise error.ClosedEnvironmentError("The vector env is closed.")
        if self._workers.interrupted:  # whatever was under way has been given up
            self._waiting = None
            self._queue.clear()

    def _check_idle(self, name: str, *, while_receiving: bool = False) -> None:
        self._check_state()
        if self._waiting is not None and not (while_receiving and self._waiting == "recv"):
            due = "reset" if self._waiting == "recv" else f"{self._waiting}_wait"
            raise error.AlreadyPendingCallError(f"Call {due} before {name}.", self._waiting)

    def _check_waiting(self, name: str) -> None:
        self._check_state()
        if self._waiting != name:
            first = "async_reset" if name == "recv" else f"{name}_async"
            raise error.NoAsyncCallError(f"Call {first} first.", name)


def _checked(results: list[Any]) -> tuple[Any, ...]:
    for env, result in enumerate(results):
        if isinstance(result, env_driver.MissingAttribute):
            raise AttributeError(f"env {env}: {result.message}")
    return tuple(results)


def _as_step(results: Results) -> Step:
    observations, rewards, terminations, truncations, groups, finals = results
    if finals:
        keys = "final_obs", "final_info"
        groups = [
            (keys, list(finals), list(map(list, zip(*finals.values(), strict=True)))),
            *groups,
        ]
    info = infos.batched(groups, len(rewards)) if groups else {}
    return observations, rewards, terminations, truncations, info
