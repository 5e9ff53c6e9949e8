"""What a rollout records in its workers before each step: frames and simulator states."""

import operator
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.columns import column
from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch, policy_batches
from mpsampler.data.nest import Array
from mpsampler.rollout.agents.loading import import_object, is_import_path
from mpsampler.store.episodes import ENV_STEP

__all__ = ["Frame", "StepRecorder", "state_function"]


class Frame(NamedTuple):
    """A rendered image. Raw, the frames of one episode can take gigabytes."""

    compressed: bytes
    shape: tuple[int, ...]

    def image(self) -> Array:
        return np.frombuffer(zlib.decompress(self.compressed), np.uint8).reshape(self.shape)


def state_function(name: str | Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What ``--save-state`` names: ``module:function``, or an attribute of the unwrapped env."""
    if not isinstance(name, str):
        return name
    if is_import_path(name):
        function: Callable[[Any], Any] = import_object(name)
        return function

    def read(env: Any) -> Any:
        value = operator.attrgetter(name)(getattr(env, "unwrapped", env))
        return value() if callable(value) else value

    return read


class StepRecorder:
    """A worker's ``record_state``. It numbers the steps, which agents of one env share.

    Args:
        video: Render each step, for ``unpack`` to return.
        frames: Render each step, for ``env_infos["frame"]``.
        state: Gives ``env_infos["state"]``.
        with_infos: Whether the env's own infos are wanted, so that none may be replaced.
    """

    _info_key = "mpsampler_recording"

    def __init__(
        self,
        *,
        video: bool = False,
        frames: bool = False,
        state: Callable[[Any], Any] | None = None,
        with_infos: bool = False,
    ) -> None:
        self.renders = video or frames
        #: The env infos that it adds.
        self.keys = ["frame"] * frames + ["state"] * (state is not None)
        self._video, self._state, self._with_infos = video, state, with_infos
        self._calls = 0

    def __call__(self, env: Any) -> dict[str, Any]:
        self._calls += 1
        note: dict[str, Any] = {"call": self._calls}
        if self._state is not None:
            note["state"] = self._state(env)
        if self.renders:
            image = np.asarray(env.render())
            if image.dtype != np.uint8:
                raise ValueError(f"render() gave {image.dtype} values, not an image of uint8.")
            note["frame"] = Frame(zlib.compress(image.tobytes(), 1), image.shape)
        return note

    def unpack(self, episode: AnyBatch) -> list[Frame]:
        """Turn the notes in one episode's infos into their own keys. Returns its video."""
        notes = [(part, part.env_infos.pop(self._info_key)) for part in policy_batches(episode)]
        by_call = {note["call"]: note for _, own in notes for note in own}
        start = min(by_call)
        for part, own in notes:
            added = {}
            if isinstance(episode, MultiAgentBatch):
                added[ENV_STEP] = np.array([note["call"] - start for note in own])
            if "frame" in self.keys:
                added["frame"] = column([note["frame"].image() for note in own])
            if "state" in self.keys:
                added["state"] = column([note["state"] for note in own])
            for key in added.keys() & part.env_infos.keys():
                if self._with_infos or key == ENV_STEP:
                    raise ValueError(f"The env's info has the key {key!r}, which is reserved.")
                part.env_infos.pop(f"_{key}", None)
            part.env_infos.update(added)
        return [by_call[call]["frame"] for call in sorted(by_call)] if self._video else []
