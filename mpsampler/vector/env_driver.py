"""A worker's side of a vector env: its envs are stepped with the caller's actions."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mpsampler.data.fields import REWARD
from mpsampler.data.layout import Target
from mpsampler.data.nest import leaves
from mpsampler.envs.adapters.dict_envs import is_multi_agent_env
from mpsampler.envs.adapters.pettingzoo import is_game
from mpsampler.envs.adapters.vector import is_vector
from mpsampler.envs.env_list import EnvList
from mpsampler.envs.group import End
from mpsampler.envs.recording import Recording
from mpsampler.envs.updates import close_or_warn, is_env
from mpsampler.ipc.mailbox import Mailbox
from mpsampler.ipc.memory.payload import Payload
from mpsampler.ipc.memory.progress_counters import ITEM
from mpsampler.ipc.waiting import Waiter
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.driver import Driver
from mpsampler.pool.protocol import Call, Importable
from mpsampler.seeding.generators import derive, seed_generators
from mpsampler.seeding.search import seed_modules_and_ids
from mpsampler.vector.infos import InfosByEnv
from mpsampler.vector.shared_arrays import BUFFER, RESET, SharedArrays, shared_layout
from mpsampler.vector.usual_steps import StepServer

# A job is a Call, or a plain tuple, which is the quickest to send. That starts with one of these,
# and the rest are the arguments of the method of that name.
ADVANCE, DESCRIBE, RESTORE, STEP = "advance", "describe", "restore", "step"
_RESETS = bytes(order & RESET for order in range(256))


class EnvFunctions(NamedTuple):
    """A worker's envs, the number of the first, and the generators that other workers get too."""

    functions: Sequence[Callable[[], Any]]
    first: int
    shared_generators: list[Any]


class EnvDescription(NamedTuple):
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class MissingAttribute(NamedTuple):
    """In place of a result, because callers of ``get_attr`` expect an ``AttributeError``."""

    message: str


class _Envs(EnvList):
    """Also notes both flags of each episode that ends, and its last observation as it was given.

    That is kept as bytes, which pickle much faster, if it is an array that matches its space, and
    otherwise in a tuple of one.
    """

    ends: list[tuple[int, bool, bool]]
    final_observations: dict[int, Any] | None

    def _end(self, row: int, observation: Any, terminated: bool, truncated: bool) -> End:
        self.ends.append((row, terminated, truncated))
        if self.final_observations is not None:
            kind, shape, dtype = self._expected
            plain = type(observation) is kind and observation.shape == shape
            self.final_observations[row] = (
                observation.tobytes()
                if plain and observation.dtype is dtype
                else (copy.deepcopy(observation),)
            )
        return row, terminated


class EnvDriver(Driver):
    """Envs are numbered in the whole vector env. Rows count from this worker's first env.

    Args:
        same_step: Whether an env is reset in the step that ends its episode.
    """

    def __init__(self, same_step: bool, seed: int, context: WorkerContext) -> None:
        self._same_step = same_step
        self._context = context
        self._built: list[Any] = []
        self._first = self._jobs = 0
        self._activity = ""
        self._usual_steps: StepServer | None = None

    @property
    def envs(self) -> _Envs:
        return self._envs

    def update_envs(self, update: EnvFunctions) -> None:
        cells, self._first = self._context.heartbeat.cells, update.first
        if self._context.n_workers > 1:  # a single worker's copies repeat nobody
            seed_modules_and_ids(self._context.seed)
        seed_generators(update.shared_generators, derive(self._context.seed, "shared"))
        cores: set[int] = set()
        for cells[ITEM], function in enumerate(update.functions, update.first):
            self._built.append(env := function())
            if not is_env(env) or is_vector(env) or is_game(env) or is_multi_agent_env(env):
                raise TypeError(f"Each of env_fns must return one gymnasium env, not {env!r}.")
            if id(core := getattr(env, "unwrapped", env)) in cores:
                raise ValueError("Two of env_fns returned the same env. Each must build its own.")
            cores.add(id(core))
        cells[ITEM] = -1
        self._envs = envs = _Envs(self._built, None, Recording())
        envs.cells = cells
        envs.fields.observation.drops_extra_keys = True  # as gymnasium and SB3 do
        envs.forget_episodes()
        self._shareable = shared_layout(envs.spec).shareable
        self._rows, self._no_rewards = range(envs.n), [0.0] * envs.n

    def close_envs(self) -> None:
        while self._built:
            close_or_warn(self._built.pop(0))

    def run(self, job: tuple[Any, ...], target: Target | None) -> Any:
        if target is not None:
            self._shared = SharedArrays(self._envs.spec, target.segment, target.steps)
            mailbox, cells = self._shared.mailbox(self._rows), self._context.heartbeat.cells
            self._usual_steps = StepServer(Mailbox(mailbox), self._usual_step, cells)
        if type(job) is Call:
            return self.apply(job.request)
        return getattr(self, job[0])(*job[1:])

    def describe(self) -> tuple[list[EnvDescription], str]:
        descriptions = [
            EnvDescription(
                env.observation_space,
                env.action_space,
                dict(getattr(env, "metadata", {})),
                getattr(env, "render_mode", None),
            )
            for env in self._built
        ]
        return descriptions, self._envs.outline()

    def step(self) -> Any:
        """The usual step, whose actions and orders are in shared memory: see ``usual_steps``."""
        assert self._usual_steps is not None
        return self._usual_steps.report()

    def after_reply(self, waiter: Waiter) -> None:
        if self._usual_steps is not None:
            self._usual_steps.listen(waiter)

    def _usual_step(self, dtype: str) -> Importable | tuple[Any, ...] | None:
        orders = self._shared.orders.tobytes()
        buffer, resets = orders[0] & BUFFER, {}
        if orders.count(buffer) < len(orders):
            resets = dict.fromkeys(itertools.compress(self._rows, orders.translate(_RESETS)))
        return self.advance(buffer, dtype, None, resets)

    def advance(
        self, buffer: int, actions: Any, stepping: Sequence[int] | None, resets: Mapping[int, Any]
    ) -> Importable | tuple[Any, ...] | None:
        """Step some rows and reset others, with the results in one of the two buffers.

        Args:
            actions: A payload of the actions by row, or their dtype if they are in shared memory.
            stepping: The rows to step; None for all that are not reset.
            resets: For each row to reset, its seed and a payload of its options, or None.

        Returns:
            The flags of the episodes that ended, the infos, the final observations and infos in
            the same-step mode, and the observations and rewards if the space cannot be shared.
            None if all are empty.
        """
        envs, first, shareable = self._envs, self._first, self._shareable
        if shareable:
            envs.observations = self._shared.observations[buffer]
        if self._jobs < 8:  # by then gymnasium's checks of the first steps are over
            self._jobs += 1
            envs.before_call()
        if stepping is None:
            stepping = [row for row in self._rows if row not in resets] if resets else self._rows
        infos, finals, rewards = InfosByEnv(), {}, self._no_rewards
        envs.ends, envs.final_observations = [], {} if self._same_step else None
        if stepping:
            self._activity = "in step"
            if type(actions) is not str:
                actions = actions.load()
            elif (actions := self._shared.actions(actions)).ndim > 1:  # an env may keep its row
                actions = actions.copy()
            rewards, _ = envs.step_in_place(actions, stepping, infos, first)  # type: ignore[arg-type]
            if self._context.check_finite:
                self._check_finite(stepping, actions, rewards)
        if shareable and len(stepping) + len(resets) == envs.n:
            self._shared.rewards[:] = rewards
        elif shareable:  # the caller may not have taken the others' yet
            for row in (*stepping, *resets):
                self._shared.rewards[row] = rewards[row]
        if envs.final_observations:
            for row, observation in envs.final_observations.items():
                finals[first + row] = observation, infos.pop(first + row, {})
            resets = {**resets, **dict.fromkeys(envs.final_observations)}
        if resets:
            self._reset(resets, infos)
        unshared = {}
        if not shareable:
            fields, rows = envs.fields.observation, {*stepping, *resets}
            unshared = {first + r: (fields.row(envs.observations, r), rewards[r]) for r in rows}
        if not (envs.ends or infos or unshared):
            return None
        result = envs.ends, infos.pack() if infos else [], finals, unshared
        plain = infos.plain and not unshared
        for last, info in finals.values():
            plain = plain and type(last) is bytes and not info
        return Importable(result) if plain else result

    def _reset(self, resets: Mapping[int, Any], infos: InfosByEnv) -> None:
        envs, rows, self._activity = self._envs, sorted(resets), "in reset"
        for row, given in resets.items():
            if given is not None:
                envs.prescribe_reset(row, given[0], given[1] and given[1].load())
        try:
            for row, info in zip(rows, envs.reset(rows), strict=True):
                if info:
                    infos.add(self._first + row, info)
        except BaseException:
            envs.forget_prescriptions()
            raise
        if self._context.check_finite:
            self._check_finite(rows, None, None)

    def _check_finite(self, rows: Sequence[int], actions: Any, rewards: Any) -> None:
        envs = self._envs
        for envs.cells[ITEM] in rows:
            row = envs.cells[ITEM]
            if actions is not None:
                for array in map(np.asarray, leaves(actions[row])):
                    if array.dtype.kind == "f":
                        REWARD._replace(name="action").check_finite(array[np.newaxis])
                REWARD.check_finite(np.array(rewards[row : row + 1]))
            envs.fields.observation.check_finite([a[row : row + 1] for a in envs.observations])
        envs.cells[ITEM] = -1

    def apply(self, request: Payload) -> list[Any]:
        """Call a function with some envs. The payload has it, and each env's own arguments."""
        function, arguments = request.load()
        envs, results, self._activity, self._jobs = self._envs, [], "", 0
        envs.before_change()
        for env, own in arguments.items():
            envs.cells[ITEM] = row = env - self._first
            results.append(function(self._built[row], *copy.deepcopy(own)))
        envs.cells[ITEM] = -1
        return results

    def restore(self, requests: Sequence[Payload], job: tuple[Any, ...]) -> Any:
        """In a rebuilt worker: set the attributes that the caller had set, then do a job."""
        for request in requests:
            self.apply(request)
        return self.run(job, None)

    def locate(self, error: BaseException) -> str:
        row = self._context.heartbeat.cells[ITEM]
        return ", ".join(filter(None, [f"env {self._first + row}" * (row >= 0), self._activity]))


def call_or_get(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        attribute = env.get_wrapper_attr(name)
    except AttributeError as error:
        return MissingAttribute(str(error))
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def set_attribute(env: Any, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)
