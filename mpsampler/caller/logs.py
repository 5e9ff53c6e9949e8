"""The caller's logging set-up: levels, formats, and where the records go."""

import functools
import logging
import logging.handlers
import os
import sys
from io import TextIOWrapper
from typing import NamedTuple

from mpsampler.caller import imports
from mpsampler.ipc import pickling
from mpsampler.ipc.signals import ignoring
from mpsampler.ipc.system import files

_STREAMS = "stdout", "stderr"


class _Handler(NamedTuple):
    """One of the standard streams, or else a file."""

    stream: str | None
    file: str | None
    encoding: str | None
    level: int
    #: Its formatter and its filters, pickled.
    parts: tuple[bytes, ...]


class _Logger(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    filters: tuple[bytes, ...]
    handlers: tuple[_Handler, ...]
    #: The installed package that it is named after, which sets it up on being imported.
    library: str | None


class LoggingSetup(NamedTuple):
    disabled_up_to: int
    level_names: tuple[tuple[str, int], ...]
    loggers: dict[str, _Logger]

    @classmethod
    def capture(cls) -> "LoggingSetup":
        every = {"root": logging.root, **logging.root.manager.loggerDict}
        loggers = {
            name: _capture_logger(logger)
            for name, logger in every.items()
            if isinstance(logger, logging.Logger) and _is_set_up(logger)
        }
        names = tuple(logging.getLevelNamesMapping().items())
        return cls(logging.root.manager.disable, names, loggers)

    def apply(self) -> None:
        logging.disable(self.disabled_up_to)
        for name, level in self.level_names:
            if name not in logging.getLevelNamesMapping():
                logging.addLevelName(level, name)
        for name, setup in self.loggers.items():
            action = functools.partial(_apply_logger, name, setup)
            imports.when_imported(setup.library or "logging", f"logger {name}", action)


def _is_set_up(logger: logging.Logger) -> bool:
    has_parts = bool(logger.level or logger.handlers or logger.filters)
    return has_parts or logger.disabled or not logger.propagate or logger is logging.root


def _capture_logger(logger: logging.Logger) -> _Logger:
    package = logger.name.partition(".")[0]
    is_library = package in sys.modules and package != "mpsampler" and not imports.is_users(package)
    real = [handler for handler in logger.handlers if type(handler) is not logging.NullHandler]
    if is_library:
        real = [handler for handler in real if isinstance(handler, logging.FileHandler)]
    handlers = [known for handler in real if (known := _capture_handler(handler))]
    if real and not handlers:  # sockets and queues stay behind, but their records are not lost
        handlers = [_Handler("stderr", None, None, real[0].level, _pickled(real[0].formatter, []))]
    return _Logger(
        logger.level,
        logger.propagate,
        logger.disabled,
        () if is_library else _pickled(*logger.filters),
        tuple(handlers),
        package if is_library else None,
    )


def _capture_handler(handler: logging.Handler) -> _Handler | None:
    parts = _pickled(handler.formatter, handler.filters)
    if isinstance(handler, logging.FileHandler):
        _append_from_now_on(handler)
        return _Handler(None, handler.baseFilename, handler.encoding, handler.level, parts)
    for name in _STREAMS if isinstance(handler, logging.StreamHandler) else ():
        if vars(handler).get("stream") in (getattr(sys, name), getattr(sys, f"__{name}__")):
            return _Handler(name, None, None, handler.level, parts)
    return None


def _append_from_now_on(handler: logging.FileHandler) -> None:
    """A file opened with mode "w" writes at its own position, over what workers have added."""
    if "a" not in handler.mode:
        with handler.lock:  # type: ignore[union-attr]
            stream, handler.mode = handler.stream, "a"
            handler.stream = None  # it opens again when it is needed
            if stream is not None:
                stream.close()


def _pickled(*objects: object) -> tuple[bytes, ...]:
    """Nothing if they cannot be pickled, which costs a format and no records."""
    with ignoring(pickling.NotPicklableError):
        return tuple(map(bytes, pickling.dump(objects)))
    return ()


def _apply_logger(name: str, setup: _Logger, _: object) -> None:
    logger = logging.getLogger(name)
    logger.setLevel(setup.level)
    logger.propagate, logger.disabled = setup.propagate, setup.disabled
    handlers = list(map(_make_handler, setup.handlers))
    if setup.library is None:
        logger.filters = list(pickling.load(setup.filters)) if setup.filters else []
    else:
        handlers += [own for own in logger.handlers if not isinstance(own, logging.FileHandler)]
    logger.handlers = handlers


class _SharedFileHandler(logging.handlers.WatchedFileHandler):
    """It appends, and follows the file when the caller's own handler rotates that."""

    def _open(self) -> TextIOWrapper:
        return open(files.open_to_append(self.baseFilename), "a", encoding=self.encoding)


@functools.cache
def _make_handler(setup: _Handler) -> logging.Handler:
    handler: logging.Handler
    if setup.file is None or not os.path.isdir(os.path.dirname(setup.file)):  # another machine's
        handler = logging.StreamHandler(getattr(sys, setup.stream or "stderr"))
    else:
        handler = _SharedFileHandler(setup.file, "a", setup.encoding, delay=True)
    handler.setLevel(setup.level)
    if setup.parts:
        with ignoring(ImportError):
            handler.formatter, handler.filters = pickling.load(setup.parts)
    return handler
