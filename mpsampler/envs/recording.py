"""Recording what an env looks like, and its simulator's state, with each step."""

import inspect
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple

from mpsampler.data.fields import DataError
from mpsampler.data.infos import Info, snapshot
from mpsampler.data.nest import Nest
from mpsampler.envs.group import wrong_step_result


class Recording(NamedTuple):
    """What to record. Both are taken before the step, so they show its observation."""

    frames: bool = False
    state: Callable[[Any], object] | None = None

    def __bool__(self) -> bool:
        return self.frames or self.state is not None

    def capture(self, env: Any) -> dict[str, object]:
        captured = {}
        if self.state is not None:
            # Our own commands record under another key, to leave "state" to the env.
            captured[getattr(self.state, "_info_key", "state")] = snapshot(self.state(env))
        if self.frames:
            if getattr(env, "render_mode", "rgb_array") is None or (frame := env.render()) is None:
                raise DataError('record_frames needs an env made with render_mode="rgb_array".')
            captured["frame"] = snapshot(frame)
        return captured


def with_captured(info: Info, captured: dict[str, object]) -> dict[Hashable, object]:
    if taken := [key for key in captured if key in info]:
        raise DataError(f"The env's info already has the key {taken[0]!r}, which recording needs.")
    return {**info, **captured}


class RecordedSteps:
    """Stands in for an env's ``step``, and adds the recording to its info."""

    def __init__(self, env: Any, recording: Recording) -> None:
        self._env = env
        self._recording = recording

    def step(self, action: Nest) -> Any:
        captured = self._recording.capture(self._env)
        result = self._env.step(action)
        return (_recorded_later if inspect.iscoroutine(result) else _recorded)(result, captured)


def _recorded(result: object, captured: dict[str, object]) -> tuple[object, ...]:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise wrong_step_result(result)
    return *result[:4], with_captured(result[4] or {}, captured)


async def _recorded_later(
    result: Awaitable[object], captured: dict[str, object]
) -> tuple[object, ...]:
    return _recorded(await result, captured)
