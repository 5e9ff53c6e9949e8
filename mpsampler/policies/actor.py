"""One way to drive every kind of policy that users pass."""

import copy
import inspect
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mpsampler.data.fields import DataError, StepFields, duplicate
from mpsampler.data.infos import InfoLog, block
from mpsampler.data.nest import Array, Nest, map_nest, take
from mpsampler.envs.seeding import find_generators


def is_parameters(update: Any) -> bool:
    """Whether an update is parameters, as opposed to a policy that replaces the agent."""
    if isinstance(update, dict | tuple | np.ndarray):
        return True
    return (isinstance(update, Mapping) or hasattr(update, "__array__")) and not is_policy(update)


def is_policy(obj: Any) -> bool:
    acts = callable(obj) or hasattr(obj, "get_actions") or hasattr(obj, "get_action")
    return acts and not isinstance(obj, type)


def check_policy(obj: Any) -> None:
    if not is_policy(obj):
        raise TypeError(
            "An agent must be an object with get_actions or get_action, a function or a torch "
            f"module, not {reprlib.repr(obj)}."
        )


def parameter_setter(policy: Any) -> Callable[[Any], Any] | None:
    return getattr(policy, "set_param_values", None) or getattr(policy, "load_state_dict", None)


def set_parameters(policy: Any, params: Any) -> None:
    setter = parameter_setter(policy)
    if setter is None:
        raise TypeError(f"The agent {reprlib.repr(policy)} has no set_param_values.")
    if _is_module(policy) and not hasattr(policy, "set_param_values") and isinstance(params, dict):
        for key, value in list(params.items()):
            if isinstance(value, np.ndarray):
                params[key] = sys.modules["torch"].tensor(value)
    setter(params)


class Actor:
    """Runs a policy on the rows of one worker, and checks and copies what it returns."""

    def __init__(self, policy: Any, fields: StepFields, n: int) -> None:
        self.policy = policy
        self.n = n
        self.fields = fields
        self._stateless = bool(getattr(policy, "stateless", False))
        self._reset = _resetter(policy, n)
        self._observe = getattr(policy, "observe", None)
        self._copies = [policy]
        self._act: Callable[[Nest], Any] | None
        if hasattr(policy, "get_actions"):
            self._act = policy.get_actions
        elif hasattr(policy, "get_action"):
            self._act = None
            if n > 1 and not self._stateless and (self._reset or self._observe):
                self._copy_for_each_row()
        elif _is_module(policy):
            self._act = self._act_as_module
        else:
            self._act = lambda observations: (policy(observations), {})
        self.observes = self._observe is not None
        self.generators = find_generators(self._copies)
        self._started = False

    def set_parameters(self, params: Any) -> None:
        for policy in self._copies[1:]:
            set_parameters(policy, copy.deepcopy(params))
        set_parameters(self.policy, params)

    def start_episodes(self, rows: list[int], *, everywhere: bool) -> None:
        """Tell the policy which rows begin an episode. A new policy has no state for any row."""
        if self._reset is not None and (rows or not self._started):
            do_resets = np.full(self.n, everywhere or not self._started)
            do_resets[rows] = True
            self._reset(do_resets)
        self._started = True

    def act(
        self, observations: list[Array], active: Array | None, infos: InfoLog, position: int
    ) -> list[Array]:
        """Actions for all rows, in new arrays. Rows outside ``active`` hold nothing valid."""
        if active is None:
            return self._act_on(observations, None, infos, position)
        if not self._stateless:  # row i stays env i, and idle rows borrow a real observation
            source = np.full(self.n, active[0])
            source[active] = active
            return self._act_on([array[source] for array in observations], None, infos, position)
        actions = self._act_on([array[active] for array in observations], active, infos, position)
        spread = self.fields.action.empty(self.n)
        for full, array in zip(spread, actions, strict=True):
            full.fill(0)
            full[active] = array
        return spread

    def _act_on(
        self, arrays: list[Array], rows: Array | None, infos: InfoLog, position: int
    ) -> list[Array]:
        observations = self.fields.observation.nest(arrays)
        if self._act is None:
            every = list(range(self.n)) if rows is None else rows.tolist()
            return self._act_row_by_row(observations, every, infos, position)
        result = self._act(observations)
        if type(result) is not tuple or len(result) != 2 or type(result[1]) is not dict:
            result = _pair("get_actions", result)
        n = self.n if rows is None else len(rows)
        actions = self.fields.action.many(result[0], n)
        for key, values in result[1].items():
            if rows is None:
                infos.add_block(position, key, block("agent_infos", key, values, n))
            else:
                infos.add_scattered(rows + position, key, block("agent_infos", key, values, n))
        return actions

    def copy_of(self, actions: list[Array]) -> Nest:
        return self.fields.action.nest([duplicate(array) for array in actions])

    def observe(self, actions: Nest, rewards: Any) -> None:
        assert self._observe is not None
        self._observe(actions, np.array(rewards, np.float64))

    def _act_as_module(self, observations: Nest) -> tuple[Any, dict[str, Any]]:
        torch = sys.modules["torch"]
        weight = next((p for p in self.policy.parameters() if p.is_floating_point()), None)

        def to_tensor(array: Array) -> Any:
            if array.dtype.hasobject:
                return array
            tensor = torch.from_numpy(array)
            if weight is None:
                return tensor
            return tensor.to(weight.device, weight.dtype if array.dtype.kind == "f" else None)

        with torch.no_grad():
            return self.policy(map_nest(to_tensor, observations)), {}

    def _act_row_by_row(
        self, observations: Nest, rows: list[int], infos: InfoLog, position: int
    ) -> list[Array]:
        actions = self.fields.action.empty(len(rows))
        for index, row in enumerate(rows):
            policy = self._copies[row % len(self._copies)]
            action, info = _pair("get_action", policy.get_action(take(observations, index)))
            self.fields.action.write(actions, index, action)
            if info:
                infos.add(position + row, info)
        return actions

    def _copy_for_each_row(self) -> None:
        """A policy that acts on one observation cannot tell rows apart, so each gets its own."""
        self._copies += [copy.deepcopy(self.policy) for _ in range(self.n - 1)]
        resets = [_resetter(policy, 1) for policy in self._copies]

        def reset(do_resets: Array) -> None:
            for row in np.flatnonzero(do_resets).tolist():
                resets[row](np.ones(1, bool))

        def observe(actions: Nest, rewards: Array) -> None:
            for row, policy in enumerate(self._copies):
                policy.observe(take(actions, slice(row, row + 1)), rewards[row : row + 1])

        self._reset = reset if self._reset else None
        self._observe = observe if self._observe else None


def _pair(method: str, result: Any) -> tuple[Any, Any]:
    if isinstance(result, tuple) and len(result) == 2:
        if result[1] is None:
            return result[0], {}
        if isinstance(result[1], Mapping):
            return result
    raise DataError(
        f"{method}() returned {reprlib.repr(result)}, but a pair was expected: "
        f"the {method.removeprefix('get_')} and a dict of infos, which may be empty."
    )


def _resetter(policy: Any, n: int) -> Any:
    reset = getattr(policy, "reset", None)
    try:
        if reset is None or inspect.signature(reset).parameters:
            return reset
    except (TypeError, ValueError):  # a builtin with no signature
        return reset
    one_at_a_time = hasattr(policy, "get_action") and not hasattr(policy, "get_actions")
    if n > 1 and not one_at_a_time:
        raise TypeError(
            f"The policy acts for {n} envs, so its reset must take do_resets: a boolean array "
            "that marks the rows where an episode starts."
        )
    return lambda do_resets: reset()


def _is_module(policy: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(policy, torch.nn.Module)
