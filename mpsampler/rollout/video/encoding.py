"""Writing frames as MP4 or GIF, and writing text on them."""

import contextlib
import ctypes.util
import functools
import importlib
import itertools
import os
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpsampler.data.nest import Array
from mpsampler.ipc.system import host
from mpsampler.store.files import PathLike, replacing

__all__ = ["check_video_support", "draw_text", "let_mujoco_render", "write_video"]

_ENCODINGS = {
    # Browsers play only yuv420p, which needs even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -crf 20 "
    "-pix_fmt yuv420p -movflags +faststart -f mp4",
    # One palette for the whole video would need all its frames in memory.
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1 -f gif",
}
# Viewers play a GIF that claims to be faster than this at 10 frames a second.
_FASTEST_GIF = 50


def check_video_support() -> None:
    """Raise ``ImportError``, with the command that mends it, unless videos can be written."""
    _require("imageio_ffmpeg")
    _require("PIL")


def let_mujoco_render() -> None:
    """Its default needs a display. Told to use an EGL that is missing, it cannot be imported."""
    if not host.has_display() and ctypes.util.find_library("EGL"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def write_video(path: PathLike, frames: Iterable[Array], fps: float) -> None:
    """Write uint8 frames of one size, holding one at a time. The suffix chooses MP4 or GIF.

    Raises:
        ValueError: If there are no frames, or they are not images of one size.
        OSError: If the video could not be written whole. ``path`` is then as it was.
    """
    path = Path(path).absolute()
    suffix = path.suffix.lower()
    if suffix not in _ENCODINGS:
        raise ValueError(f"A video's name must end in .mp4 or .gif, unlike {path.name!r}.")
    if not fps > 0:
        raise ValueError(f"fps must be positive, not {fps!r}.")
    images = map(_as_rgb, frames)
    first = next(images, None)
    if first is None:
        raise ValueError(f"There are no frames for {path.name!r}.")
    rate = min(fps, _FASTEST_GIF) if suffix == ".gif" else fps
    source = f"-f rawvideo -pix_fmt rgb24 -s {first.shape[1]}x{first.shape[0]} -r {rate} -i -"
    # imageio's own writer ignores ffmpeg's exit status, so a full disk would pass unnoticed.
    command = [_require("imageio_ffmpeg").get_ffmpeg_exe(), "-y", "-v", "error", *source.split()]
    with replacing(path) as draft, tempfile.TemporaryFile() as log:
        command += [*_ENCODINGS[suffix].split(), f"file:{draft}"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log)
        assert process.stdin is not None
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin as pipe:
                for image in itertools.chain([first], images):
                    if image.shape != first.shape:
                        raise ValueError(f"Frames differ in size: {first.shape}, {image.shape}.")
                    pipe.write(image.tobytes())
        finally:
            process.wait()
        log.seek(0)
        complaints = log.read().decode(errors="replace").splitlines()
        if process.returncode or complaints:
            reason = complaints[0] if complaints else f"ffmpeg's status was {process.returncode}"
            raise OSError(f"Cannot write {path}: {reason}")


def draw_text(frame: Array, lines: Sequence[str]) -> Array:
    """An RGB copy of ``frame`` with ``lines`` in its top left corner, white on black."""
    image = _require("PIL.Image").fromarray(_as_rgb(frame))
    pen = _require("PIL.ImageDraw").Draw(image)
    size = max(10, min(image.size) // 24)
    font, margin, top = _font(size), size // 4, 0
    for line in lines:
        text, bottom = " ".join(line.splitlines()), top + size + 2 * margin
        pen.rectangle((0, top, font.getlength(text) + 2 * margin, bottom), fill="black")
        pen.text((margin, top + margin // 2), text, fill="white", font=font)
        top = bottom
    return np.array(image)


def _as_rgb(frame: Array) -> Array:
    image = np.asarray(frame)
    if image.ndim == 2:
        image = image[..., np.newaxis]
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (1, 3, 4):
        raise ValueError(
            "A frame must be uint8 with shape (height, width) or (height, width, channels), "
            f"not {image.dtype} with shape {np.shape(frame)}."
        )
    return image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3]


@functools.cache
def _font(size: int) -> Any:
    return _require("PIL.ImageFont").load_default(size)


def _require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'Videos need {error.name}. In a checkout of mpsampler, run: pip install ".[video]"'
        ) from None
