"""A gymnasium vector env with several envs in each worker process."""

import functools
import multiprocessing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np
from gymnasium import error
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from mpsampler.data.arguments import one_of, optional_limit, whole_number
from mpsampler.data.nest import Array
from mpsampler.data.spec import AnySpace
from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.process.keeper import CLOSE_SECONDS
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.pool.options import Options
from mpsampler.vector import arguments, joint, proxies, tables
from mpsampler.vector.calls import Call
from mpsampler.vector.env_workers import Actions, EnvWorkers, Results
from mpsampler.vector.members import MemberLayout, Rows, Step
from mpsampler.vector.tables import Chosen

T = TypeVar("T")
Seeds = int | Sequence[int | None] | None
ResetOptions = dict[str, Any] | Sequence[dict[str, Any] | None] | None


class MultiprocessingVectorEnv(VectorEnv[Any, Any, Array]):
    """Steps gymnasium envs in worker processes, and returns what ``SyncVectorEnv`` would.

    It has the arguments and methods of ``AsyncVectorEnv``. A worker that dies or hangs is rebuilt:
    its envs are truncated at that step, with their last observation, a reward of 0 and
    ``info["worker_restarted"]``. If a step raises or is interrupted, the next one truncates the
    envs that it may have moved in the same way, with ``info["episode_interrupted"]``. A call from
    a second thread waits for the one that is running. A truncated env resets as its autoreset mode
    says, and a new worker repeats the calls that had changed its envs.

    Infos must be picklable, and are fastest as numbers and small arrays. Numbers of different types
    under one key, such as 0 and 0.5, are not rounded to the first env's. An observation of the
    wrong shape, or a reward that is not a number, raises ``WorkerError``. ``call`` refuses
    ``reset``, ``step`` and ``close``.

    A PettingZoo env's observations must be arrays, or dicts and tuples of them. Env ``i`` gets the
    seed ``seed + i``, and its rows belong together: a call reaches it once and gives each row the
    result, and ``reset_mask``, ``batch_size`` and ``env_id`` must take in all of them or none.
    ``call_each`` reaches it once for each different argument, and ``set_attr`` takes one value.
    Calls reach the sub-envs of a ``SyncVectorEnv``, and any other vector env itself. To
    ``step_timeout``, a step of all its sub-envs is one step.

    Args:
        env_fns: A function that builds each env. One that returns a PettingZoo parallel env, or a
            vector env with the same ``autoreset_mode``, gets a row for each agent or sub-env, and
            ``num_envs`` counts rows. An absent agent's row has zeros and is terminated, its action
            is ignored, and ``info["present"]`` is False.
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
        batch_size: How many rows ``recv`` returns; by default all.
        step_timeout: Seconds after which a step, reset or construction counts as a death.
        max_restarts: How many failures of one worker in a row are survived.
        on_error: With "restart", an exception in an env is treated like its worker's death.
        check_finite: Whether NaN or infinity in observations, actions or rewards is an error.
        threads_per_worker: The thread limit for torch and BLAS in each worker.
        start_method: "exec" starts fresh interpreters. "fork" copies this process, and so can
            pass on objects that cannot be pickled.
        close_timeout: Seconds that each env has to close before its worker is killed.
        concurrent_envs: Whether a worker's envs wait side by side, on threads or an event loop.
    """

    _adapt = staticmethod(joint.as_rows)
    #: None where each env has one agent.
    _members: MemberLayout | None

    def __init__(
        self,
        env_fns: Iterable[Callable[[], object]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[AnySpace, AnySpace] = "same",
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
        close_timeout: float = CLOSE_SECONDS,
        concurrent_envs: bool = False,
    ) -> None:
        super().__init__()
        if worker is not None:
            raise ValueError("worker= replaces AsyncVectorEnv's loop. Wrap the envs instead.")
        if context is not None:
            one_of("context", context, "fork", "spawn", "forkserver")
        if most := optional_limit("max_concurrency", max_concurrency):
            if concurrent_envs:
                raise ValueError("max_concurrency cannot hold with concurrent_envs=True.")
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
            concurrent_envs=concurrent_envs,
        )
        self.env_fns = list(env_fns)
        batch_size = optional_limit("batch_size", batch_size)
        self.copy, self.observation_mode = copy, observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._never_resets = self.autoreset_mode is AutoresetMode.DISABLED
        self._same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        adapt = functools.partial(self._adapt, self.autoreset_mode)
        self._workers = workers = EnvWorkers(
            self.env_fns, n_workers, options, same_step=self._same_step, adapt=adapt
        )
        self.num_envs = workers.n * workers.width
        self.batch_size = batch_size or self.num_envs
        self._envs_in_batch, spare_rows = divmod(self.batch_size, workers.width)
        #: The method whose second half is due, or "recv" while envs are stepped one by one.
        self._waiting: str | None = None
        self._unreceived = 0
        #: The envs whose results ``recv`` owed when a call raised. It starts them again.
        self._cut_off: set[int] = set()
        #: By env, its part of the latest reset, until ``send`` shows that the caller has got it.
        self._seeds: dict[int, int | None] = {}
        self._keywords: dict[int, Payload] = {}
        self._was_reset = False
        try:
            if self.batch_size > self.num_envs:
                raise ValueError(f"batch_size is {batch_size}, but there are {self.num_envs} envs.")
            if spare_rows:
                raise ValueError(f"batch_size must be a multiple of an env's {workers.width} rows.")
            self._lay_out()
        except BaseException:
            self.close()
            raise
        first = workers.descriptions[0]
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self.copy |= self._members is not None

    def _lay_out(self) -> None:
        """Set the spaces, and ``_members``."""
        workers = self._workers
        has_members = workers.descriptions[0].members is not None
        self._members = Rows(workers, same_step=self._same_step) if has_members else None
        specs = [spec for own in workers.descriptions for spec in own.specs()]
        spaces = arguments.observation_spaces(specs, self.observation_mode)
        self.observation_space, self.single_observation_space = spaces
        self.single_action_space = specs[0].action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._has_array_actions = self.action_space.shape is not None

    def reset(
        self, *, seed: Seeds = None, options: ResetOptions = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those marked in ``options["reset_mask"]``.

        Args:
            seed: A seed or None for each env, or one number to which each adds its index.
            options: One dict for all the envs, or a list with one for each.
        """
        workers = self._workers
        with workers.lock:
            seeds, keywords = self._check_reset(seed, options)
            with workers:
                self._waiting = None
                workers.reset(seeds, keywords)
                workers.finish()
                return self._take_reset()

    def reset_async(self, seed: Seeds = None, options: ResetOptions = None) -> None:
        """The first half of ``reset``."""
        self._start_reset(seed, options, "reset")

    def _check_reset(
        self, seed: Seeds, options: ResetOptions
    ) -> tuple[dict[int, int | None], dict[int, Payload]]:
        n = self._workers.n
        resets = self._members.resets if self._members else functools.partial(arguments.resets, n)
        seeds, keywords = resets(seed, options)
        self._check_idle("reset", while_receiving=len(seeds) == n)
        if len(seeds) < n and not self._was_reset:
            raise error.ResetNeeded("Reset all the envs once, before resetting some.")
        return seeds, keywords

    def _start_reset(self, seed: Seeds, options: ResetOptions, second_half: str) -> None:
        workers = self._workers
        with workers.lock:
            seeds, keywords = self._check_reset(seed, options)
            with workers:
                self._waiting = None
                workers.reset(seeds, keywords)
                self._was_reset &= second_half != "recv"
                self._seeds, self._keywords, self._cut_off = seeds, keywords, set()
                self._waiting, self._unreceived = second_half, workers.n

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """The second half of ``reset``. After a ``multiprocessing.TimeoutError``, call it again."""
        return self._wait("reset", self._workers.finish, timeout, self._take_reset)

    def _take_reset(self) -> tuple[Any, dict[str, Any]]:
        workers = self._workers
        results = workers.take_all(copied=self.copy)
        self._was_reset = True
        if self._members:
            observations, *_, infos = self._members.as_step(workers.everybody, results, reset=True)
            return observations, infos
        return results.observations, workers.infos.batched(workers.everybody, tables.INFO)

    def step(self, actions: Any, env_id: Sequence[int] | Array | None = None) -> Step:
        """Step every env. Each gets its action as it is given, in the same dtype.

        Args:
            env_id: As in EnvPool, this makes it ``send`` and then ``recv``.
        """
        workers = self._workers
        with workers.lock:
            if env_id is not None:
                self.send(actions, env_id)
                return self.recv()
            checked = self._check_step(actions)
            with workers:
                workers.step(workers.everybody, checked)
                workers.finish()
                return self._take_step()

    def step_async(self, actions: Any) -> None:
        """The first half of ``step``, after which the caller is free until ``step_wait``."""
        workers = self._workers
        with workers.lock:
            checked = self._check_step(actions)
            with workers:
                workers.step(workers.everybody, checked)
                self._waiting = "step"

    def step_wait(self, timeout: float | None = None) -> Step:
        """The second half of ``step``. After a ``multiprocessing.TimeoutError``, call it again."""
        return self._wait("step", self._workers.finish, timeout, self._take_step)

    def _check_step(self, actions: Any) -> Actions:
        if self._waiting or self.closed:
            self._check_idle("step")
        if not self._was_reset:
            raise error.ResetNeeded("Call reset before step.")
        if self._never_resets and (ended := self._workers.ended()):
            raise AssertionError(  # as gymnasium's own vector envs do
                f"The episodes of envs {ended} have ended, and autoreset is disabled. "
                'Reset them first, with options={"reset_mask": mask}.'
            )
        return self._check_actions(self._workers.everybody, actions)

    def _check_actions(self, chosen: Chosen, actions: Any) -> Actions:
        if self._members:
            return self._members.freeze_actions(chosen, actions)
        if type(actions) is not np.ndarray:
            actions = arguments.without_tensors(actions)
        if not (self._has_array_actions and type(actions) is np.ndarray and actions.ndim):
            actions = list(iterate(self.action_space, actions))
        if len(actions) != len(chosen.envs):
            raise ValueError(f"Got {len(actions)} actions for {len(chosen.envs)} envs.")
        return self._workers.freeze_actions(chosen, actions)

    def _take_step(self) -> Step:
        return self._as_step(self._workers.everybody, self._workers.take_all(copied=self.copy))

    def _as_step(self, chosen: Chosen, results: Results) -> Step:
        if self._members:
            return self._members.as_step(chosen, results)
        reader = self._workers.infos
        info = reader.batched(chosen, tables.INFO)
        if self._same_step and (ended := results.terminations | results.truncations).any():
            finals, rows = np.empty(len(ended), object), ended.nonzero()[0].tolist()
            records = reader.dicts([chosen.envs[row] for row in rows], tables.FINAL_OBSERVATION)
            for row, record in zip(rows, records, strict=True):
                finals[row] = record["observation"]
            info |= {"final_obs": finals, "_final_obs": ended, "_final_info": ended.copy()}
            info["final_info"] = reader.batched(chosen, tables.FINAL_INFO)
        return *results, info

    def _wait(
        self,
        name: str,
        wait: Callable[[float | None], bool],
        timeout: float | None,
        take: Callable[[], T],
    ) -> T:
        with self._workers.lock:
            self._check_waiting(name)
            with self._workers:
                if wait(timeout):
                    self._waiting = None
                    return take()
        raise multiprocessing.TimeoutError(f"{name}_wait has timed out after {timeout} s.")

    def async_reset(self, seed: Seeds = None, options: ResetOptions = None) -> None:
        """Start to reset every env, for use with ``recv`` and ``send``. ``reset`` ends that use."""
        if self._never_resets or (isinstance(options, Mapping) and "reset_mask" in options):
            raise ValueError("recv and send need envs that reset themselves, and no reset_mask.")
        self._start_reset(seed, options, "recv")

    def recv(self, timeout: float | None = None) -> Step:
        """The results of the first ``batch_size`` envs to be ready, named in ``info["env_id"]``.

        After any exception, such as ``multiprocessing.TimeoutError``, call it again. An env's
        error or an interrupt truncates the envs that had been started and not yet returned.
        """
        workers, count = self._workers, self._envs_in_batch
        with workers.lock:
            self._check_waiting("recv")
            if self._unreceived < count:
                message = f"recv needs {count} envs, but only {self._unreceived} have been started."
                raise error.NoAsyncCallError(message, "recv")
            with workers:
                if self._cut_off:
                    self._start_again()
                if workers.wait_for(count, timeout):
                    chosen, results = workers.take_ready(count)
                    self._unreceived -= count
                    step = self._as_step(chosen, results)
                    step[4]["env_id"] = (
                        self._members.rows_of(chosen.envs)
                        if self._members
                        else np.array(chosen.envs, np.int32)
                    )
                    step[4]["_env_id"] = np.frombuffer(bytearray(b"\1" * self.batch_size), bool)
                    return step
        raise multiprocessing.TimeoutError(f"recv has timed out after {timeout} s.")

    def _start_again(self) -> None:
        envs = sorted(self._cut_off)
        seeds = {env: self._seeds[env] for env in envs if env in self._seeds}
        self._workers.reset_some(seeds, self._keywords)
        self._workers.step_interrupted([env for env in envs if env not in seeds])
        self._cut_off = set()

    def send(
        self,
        actions: Any,
        env_id: Sequence[int] | Array | None = None,
        *,
        env_ids: Sequence[int] | Array | None = None,
    ) -> None:
        """Start a step of envs that ``recv`` has returned, with an action for each.

        Args:
            env_id: Which envs; by default all. ``env_ids`` is another name for it.
        """
        workers, given = self._workers, env_ids if env_id is None else env_id
        with workers.lock:
            self._check_waiting("recv")
            chosen = workers.everybody
            if given is not None:
                rows = arguments.env_ids(given)
                chosen = workers.choose(self._members.envs_of(rows) if self._members else rows)
            early = workers.unreceived(chosen)
            if self._cut_off:
                early = sorted(self._cut_off.intersection(chosen.envs).union(early))
            if early:
                raise ValueError(f"recv has not returned the envs {early} since they were started.")
            checked = self._check_actions(chosen, actions)
            with workers:
                for env in chosen.envs if self._seeds else ():
                    self._seeds.pop(env, None)
                self._unreceived += len(chosen.envs)
                workers.step(chosen, checked)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method, or read an attribute, of every env.

        A call that changes an env is made again in the env that replaces it after a failure.
        """
        return self._call(self._freeze_call(name, [(name, args, kwargs)] * self.num_envs))

    def call_each(self, name: str, args_list: Sequence[Any]) -> tuple[Any, ...]:
        """Call a method of every env with its own arguments: a tuple of them, or else one."""
        if len(args_list) != self.num_envs:
            raise ValueError(
                f"Got {len(args_list)} arguments of {name!r} for {self.num_envs} envs."
            )
        every: list[tuple[object, ...]] = [
            (name, own if isinstance(own, tuple) else (own,), {}) for own in args_list
        ]
        if isinstance(self._members, Rows):
            every = self._members.shared(every)
        return self._call(self._freeze_call(name, every))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """The first half of ``call``."""
        call = self._freeze_call(name, [(name, args, kwargs)] * self.num_envs)
        with self._workers.lock:
            self._check_idle("call")
            with self._workers:
                self._barrier, self._waiting = call.start(), "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The second half of ``call``. After a ``multiprocessing.TimeoutError``, call it again."""
        wait = lambda seconds: self._barrier.wait(seconds)  # noqa: E731  # there may be none yet
        return tuple(self._wait("call", wait, timeout, lambda: self._barrier).values())

    def _freeze_call(self, name: str, every: Sequence[tuple[object, ...]]) -> Call:
        _check_name(name)
        return Call(self._workers, proxies.call_or_get, dict(enumerate(every)), name)

    def _call(self, call: Call) -> tuple[Any, ...]:
        with self._workers.lock:
            self._check_idle("call", while_receiving=True)
            return tuple(call.results())

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute of every env."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env, for good: a rebuilt worker sets it again.

        Args:
            values: A list or tuple with a value for each env, or one value for all.
        """
        every = dict.fromkeys(range(self.num_envs), (name, values))
        if isinstance(values, list | tuple):
            if len(values) != self.num_envs:
                raise ValueError(f"Got {len(values)} values of {name!r} for {self.num_envs} envs.")
            if isinstance(self._members, Rows) and self._members.are_agents:
                self._members.by_env(values, repr(name))  # or the last row's would win
            every = {env: (name, value) for env, value in enumerate(values)}
        self._call(Call(self._workers, proxies.set_attribute, every, name, sets=True))

    @property
    def envs(self) -> list[proxies.EnvProxy]:
        """Stand-ins for the envs, which read, set and call their attributes in the workers."""
        runs = (functools.partial(self._run_on_env, env) for env in range(self.num_envs))
        return list(map(proxies.EnvProxy, runs))

    def _run_on_env(
        self, env: int, function: Callable[[Any], Any], *, name: str, reads: bool
    ) -> Any:
        _check_name(name)
        return self._call(Call(self._workers, function, {env: ()}, name, reads=reads))[0]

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
        return self._workers.pool.failures.restarts

    @property
    def worker_pids(self) -> list[int | None]:
        """Each worker's process id, or None while it is not running."""
        return self._workers.pool.pids

    def close_extras(self, **kwargs: Any) -> None:
        """Close the envs and end the workers. It works from any thread."""
        if hasattr(self, "_workers"):
            self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_state(self) -> None:
        workers = self._workers
        if self.closed:
            raise error.ClosedEnvironmentError("The vector env is closed.")
        if workers.interrupted:  # whatever was under way has been given up
            workers.check_usable()  # another thread's close may have cut it short
            if self._waiting == "recv":
                self._cut_off.update(workers.unreceived(workers.everybody))
                self._unreceived = len(self._cut_off)
            else:
                self._waiting = None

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


def _check_name(name: str) -> None:
    if name in ("reset", "step", "close"):
        raise ValueError(f"Use the vector env's own {name}, which keeps track of its envs.")
