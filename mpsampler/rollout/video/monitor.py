"""The videos of a rollout."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.multi_agent import AnyBatch, env_steps_of, policy_batches
from mpsampler.data.nest import Array
from mpsampler.envs.resolver import with_render_mode
from mpsampler.errors import as_value_error
from mpsampler.rollout.agents.envs import built, each_env
from mpsampler.rollout.agents.loading import LoadedAgent
from mpsampler.rollout.episodes import EpisodeRunner, RecordedEpisode, Resets
from mpsampler.rollout.recording import StepRecorder
from mpsampler.rollout.video.encoding import draw_text, write_video
from mpsampler.store.episodes import ENV_STEP, rewards_without_action
from mpsampler.store.files import check_writable

__all__ = ["OVERLAYS", "Monitor", "record_one_episode", "rendering"]

OVERLAYS = ("step", "return", "value")

_ATTEMPTS = 10


def rendering(agent: LoadedAgent, mode: str) -> LoadedAgent:
    """The agent in an env with this ``render_mode``."""
    source = each_env(with_render_mode, agent.env, mode)
    with as_value_error("Cannot show the env"), built(source) as env:
        if getattr(env, "render_mode", None) != mode:
            raise ValueError(f"it does not take render_mode={mode!r}.")
    return dataclasses.replace(agent, env=source)


class Monitor:
    """Writes a video of each episode into the folder ``monitor`` beside the output."""

    def __init__(self, out: Path | None, overlay: Sequence[str], *, may_replace: bool) -> None:
        self._folder = (out.parent if out else Path()) / "monitor"
        self._prefix = f"{out.name}-episode" if out else "episode"
        self._overlay = overlay
        self._started = False
        if not may_replace and (taken := next(self._existing(0), None)):
            raise ValueError(f"{taken} exists. Use --overwrite, or move it.")
        check_writable(self._file(0))

    def add(self, recorded: RecordedEpisode, fps: float) -> None:
        index = int(recorded.episode.episode_ids[0])
        _write(self._file(index), recorded, fps, self._overlay)
        if not self._started:
            for stale in list(self._existing(index + 1)):
                stale.unlink()
        self._started = True

    def _file(self, index: int) -> Path:
        return self._folder / f"{self._prefix}-{index:06}.mp4"

    def _existing(self, first: int) -> Iterator[Path]:
        for file in self._folder.glob("*.mp4"):
            match = re.fullmatch(rf"{re.escape(self._prefix)}-(\d{{6,}})\.mp4", file.name)
            if match and int(match[1]) >= first:
                yield file


def record_one_episode(
    path: Path,
    agent: LoadedAgent,
    resets: Resets,
    *,
    overlay: Sequence[str],
    min_frames: int,
    most_steps: int | None,
) -> None:
    """Record the first of episodes 0 to 9 that has ``min_frames`` steps, or else the longest."""
    most = most_steps and max(most_steps, min_frames)
    runner = EpisodeRunner(
        agent,
        resets,
        backend="local",
        workers=1,
        most_steps=most,
        recorder=StepRecorder(video=True),
    )
    with contextlib.closing(runner):
        (best,) = runner.episodes(0, 1)
        for index in range(1, min(_ATTEMPTS, resets.listed or _ATTEMPTS)):
            if len(best.frames) < min_frames:
                best = max(best, *runner.episodes(index, 1), key=lambda own: len(own.frames))
    _write(path, best._replace(frames=best.frames[:most]), runner.fps, overlay)


def _write(path: Path, recorded: RecordedEpisode, fps: float, overlay: Sequence[str]) -> None:
    images = (frame.image() for frame in recorded.frames)
    if overlay:
        images = (
            draw_text(image, lines)
            for image, lines in zip(images, captions(recorded.episode, overlay), strict=False)
        )
    write_video(path, images, fps)


def captions(episode: AnyBatch, overlay: Sequence[str]) -> list[list[str]]:
    """The text for each frame, which shows the moment before its step."""
    n, parts = env_steps_of(episode), policy_batches(episode)

    def by_step(values: Sequence[Array]) -> Array:
        if isinstance(episode, EpisodeBatch):
            return values[0]
        steps = np.concatenate([part.env_infos[ENV_STEP] for part in parts])
        return np.bincount(steps, np.concatenate(values), n)

    earned = np.append(0, by_step([part.rewards for part in parts]).cumsum())
    for step, _, reward in rewards_without_action(episode):
        earned[step + 1 :] += reward
    texts = {"step": list(map(str, range(n))), "return": [f"{value:.2f}" for value in earned]}
    if "value" in overlay:
        values = [part.agent_infos.get("value", np.empty(0)).ravel() for part in parts]
        if any(len(own) != len(part.rewards) for own, part in zip(values, parts, strict=True)):
            raise ValueError('Cannot overlay the value: the policy reports no agent info "value".')
        texts["value"] = [f"{value:.2f}" for value in by_step(values)]
    return [[f"{name} {texts[name][t]}" for name in overlay] for t in range(n)]
