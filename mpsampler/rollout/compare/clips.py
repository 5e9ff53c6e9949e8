"""A small film of each agent's first episode, and those films side by side."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpsampler.data.multi_agent import AnyBatch, policy_batches
from mpsampler.data.nest import Array
from mpsampler.rollout.video.encoding import draw_text, write_video
from mpsampler.store.files import replacing

CLIP_STEPS = 300
CLIPS_PER_GRID = 16

_FPS = 25
_WIDTH, _HEIGHT = 288, 216
_LABEL_HEIGHT = 40
_LABEL_CANVAS = 336  # draw_text sizes its letters by the image, and a tile's would be too small
_GAP = 4


class FrameRecorder:
    """Shrinks frames in the worker, and numbers them, as a game deals them out to its players."""

    _info_key = "mpsampler_frame"

    def __init__(self) -> None:
        self._step = -1

    def __call__(self, env: Any) -> dict[str, Any]:
        from PIL import Image, ImageOps

        if getattr(env, "render_mode", "rgb_array") != "rgb_array" or (
            (frame := env.render()) is None
        ):
            raise ValueError('the env does not render with render_mode="rgb_array".')
        self._step += 1
        image = Image.fromarray(np.asarray(frame)).convert("RGB")
        return {"step": self._step, "frame": np.asarray(ImageOps.pad(image, (_WIDTH, _HEIGHT)))}


def save_clip(path: Path, batch: AnyBatch) -> None:
    """One member for each frame, so that a grid holds only one frame of each clip at a time."""
    shots = (
        shot for part in policy_batches(batch) for shot in part.env_infos[FrameRecorder._info_key]
    )
    by_step = {shot["step"]: shot["frame"] for shot in shots}
    first = min(by_step)  # the recorder counts on from its worker's earlier episodes
    frames = {str(step - first): frame for step, frame in by_step.items()}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **frames)


def is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile, zlib.error):
        return False


def write_grid(path: Path, clips: Mapping[str, Path]) -> None:
    """Play the clips in step, each under its label. One that has ended stays on its last frame."""
    with contextlib.ExitStack() as stack:
        films = {label: stack.enter_context(np.load(clip)) for label, clip in clips.items()}
        write_video(path, _grid_frames(films), _FPS)


def _grid_frames(films: Mapping[str, Any]) -> Iterator[Array]:
    columns = len(films) if len(films) <= 3 else math.ceil(math.sqrt(len(films)))
    height, width = _HEIGHT + _LABEL_HEIGHT + _GAP, _WIDTH + _GAP
    grid = np.zeros((math.ceil(len(films) / columns) * height, columns * width, 3), np.uint8)
    blank = np.zeros((_LABEL_CANVAS, _LABEL_CANVAS, 3), np.uint8)
    for step in range(max(map(len, films.values()))):
        for index, (label, film) in enumerate(films.items()):
            if step < len(film):
                ended = step == len(film) - 1 and len(film) < CLIP_STEPS
                caption = draw_text(blank, [label, f"step {step + 1}" + " (the last)" * ended])
                tile = np.concatenate([caption[:_LABEL_HEIGHT, :_WIDTH], film[str(step)]])
                top, left = index // columns * height, index % columns * width + _GAP // 2
                grid[top : top + len(tile), left : left + _WIDTH] = tile
        yield grid.copy()
