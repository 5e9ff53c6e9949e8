"""Reports as JSON files."""

import contextlib
import dataclasses
import json
import math
import os
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness.results import Report
from mpsampler.store import files

__all__ = ["FORMAT_VERSION", "check_writable", "load", "replacing", "save"]

FORMAT_VERSION = 1
"""Raise it when a field is removed or changes meaning. Readers ignore fields they do not know."""

_NAMES = {
    bool: "true or false",
    dict: "an object",
    float: "a finite number",
    int: "a whole number",
    list: "a list",
    str: "a string",
}


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Raise if ``path`` cannot be written, and leave it as it is."""
    with _explaining(path):
        if path.exists() and not path.is_file():
            raise BenchError(f"cannot write {path}: it is not a regular file")
        files.check_writable(Path(os.path.realpath(path)))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then replaces ``path``, or what ``path`` links to."""
    with _explaining(path), files.replacing(Path(os.path.realpath(path))) as draft:
        yield draft


def save(report: Report, path: Path) -> None:
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(report)}
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def _expect(value: Any, kind: type, where: str) -> Any:
    if kind is float and type(value) is int:
        value = float(value)
    elif kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"{where} should be {_NAMES[kind]}, not {json.dumps(value)[:40]}")
    return value


def _parse(value: Any, kind: Any, where: str) -> Any:
    """Turn JSON into the type ``kind``, so that the result classes are the only schema."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _parse(value, arguments[0], where)
    if origin is typing.Literal:
        if value not in arguments:
            raise ValueError(f"{where} should be one of {arguments}, not {json.dumps(value)[:40]}")
        return value
    if origin is list:
        items = enumerate(_expect(value, list, where))
        return [_parse(item, arguments[0], f"{where}[{index}]") for index, item in items]
    if origin is dict:
        pairs = _expect(value, dict, where).items()
        return {key: _parse(item, arguments[1], f"{where}.{key}") for key, item in pairs}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        _expect(value, dict, where)
        fields = {}
        for field in dataclasses.fields(kind):
            place = f"{where}.{field.name}".lstrip(".")
            if field.name in value:
                fields[field.name] = _parse(value[field.name], field.type, place)
            elif field.default is field.default_factory is dataclasses.MISSING:
                raise ValueError(f"{place} is missing")
        return kind(**fields)
    return _expect(value, kind, where)


def load(path: Path) -> Report:
    remedy = "write a new one with --json"
    try:
        # Given bytes, json detects UTF-16, UTF-32 and a byte-order mark by itself.
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path} is not valid JSON ({error}); {remedy}") from None
    if not isinstance(content, dict) or "format_version" not in content:
        raise BenchError(f"{path} is not a benchmark report: it has no format_version; {remedy}")
    try:
        version = _expect(content["format_version"], int, "format_version")
        if version > FORMAT_VERSION:
            raise BenchError(
                f"{path} has format {version}, and this mpsampler reads up to {FORMAT_VERSION}; "
                f"upgrade mpsampler, or {remedy}"
            )
        report: Report = _parse(content, Report, "")
    except (ValueError, OverflowError) as error:
        raise BenchError(f"{path} is damaged: {error}; {remedy}") from None
    return report
