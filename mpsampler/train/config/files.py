"""Reading JSON and YAML as people save them, and merging what was read."""

import copy
import itertools
import json
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from gymnasium import Space

from mpsampler.ipc.signals import ignoring

__all__ = ["merge", "read_config", "read_data_file"]

MAX_FILE_BYTES = 2**20
#: How much aliases may add to a config, counting each value and each character of YAML's.
MAX_REPEATED = 1_000_000
MAX_DEPTH = 50

_OPENS_JSON = re.compile(rb"[^!-~]*[{[]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


def merge(base: Mapping[Any, Any], overrides: Mapping[Any, Any]) -> dict[Any, Any]:
    """``overrides`` laid over ``base``, dict by dict. The result shares no dict or list."""
    result = {key: _copy(value) for key, value in base.items()}
    for key, value in overrides.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        both = both and not isinstance(value, Space)  # a Dict space is one value
        result[key] = _like(result[key], merge(result[key], value)) if both else _copy(value)
    return result


def is_same(a: Any, b: Any) -> bool:
    """Whether two config values are equal. Objects other than spaces must be identical."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and type(a) is type(b):
        return a is b or (len(a) == len(b) and all(map(is_same, a, b)))
    plain = all(isinstance(x, numbers.Real | str | Space) for x in (a, b))
    return a is b or (plain and bool(a == b))


def differences(new: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of ``new`` that merging it over ``old`` would change."""
    found = {}
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            if inner := differences(value, old[key]):
                found[key] = inner
        elif key not in old or not is_same(value, old[key]):
            found[key] = value
    return found


def check_size(config: Any) -> None:
    """Raise ``ValueError`` if copying ``config`` would never end, or multiply its size."""

    def parts(value: Any) -> tuple[int, Iterable[Any]]:
        items = value.values() if isinstance(value, Mapping) else value
        return 1 + len(value), [item for item in items if isinstance(item, dict | list | tuple)]

    _check_expansion(config, parts)


def _check_expansion(root: Any, parts: Callable[[Any], tuple[int, Iterable[Any]]]) -> None:
    """``parts`` gives a node's own size and its children. Each node is visited only once."""
    sizes: dict[int, int] = {}
    repeated = 0

    def measure(node: Any, depth: int) -> int:
        nonlocal repeated
        if id(node) in sizes:
            repeated += sizes[id(node)]
            if repeated > MAX_REPEATED:
                raise ValueError(
                    f"it is too large: its aliases repeat more than {MAX_REPEATED:,} values."
                )
        elif depth > MAX_DEPTH:
            raise ValueError(f"it contains itself, or is nested more than {MAX_DEPTH} deep.")
        else:
            own, children = parts(node)
            sizes[id(node)] = own + sum(measure(child, depth + 1) for child in children)
        return sizes[id(node)]

    measure(root, 0)


def read_data_file(path: str | os.PathLike[str]) -> Any:
    """The contents of a JSON or YAML file, in UTF-8 or in UTF-16 with a byte order mark.

    Raises:
        ValueError: With one line that names the file and the mistake.
    """
    try:
        with open(path, "rb") as file:
            data, suffix = file.read(MAX_FILE_BYTES + 1), Path(path).suffix.lower()
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is too large: the limit is {MAX_FILE_BYTES:,} bytes.")
        is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and _OPENS_JSON.match(data))
        return _parse_json(data) if is_json else _parse_yaml(data)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def read_config(text_or_path: str | os.PathLike[str]) -> dict[str, Any]:
    """The dict in inline JSON, or in a JSON or YAML file. Raises as ``read_data_file`` does."""
    if isinstance(text_or_path, str) and _is_inline(text_or_path):
        try:
            config = _parse_json(text_or_path)
        except ValueError as error:
            raise ValueError(f"{source_name(text_or_path)}: {error}") from None
    else:
        config = read_data_file(text_or_path)
    if not isinstance(config, dict):
        found = "nothing" if config is None else f"a {type(config).__name__}"
        raise ValueError(f"{source_name(text_or_path)}: expected keys and values, found {found}.")
    return config


def source_name(text_or_path: str | os.PathLike[str]) -> str:
    """What an error calls a config."""
    inline = isinstance(text_or_path, str) and _is_inline(text_or_path)
    return "The inline config" if inline else str(text_or_path)


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return _like(value, merge(value, {}))
    return [_copy(item) for item in value] if type(value) is list else value


def _like(original: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """An env may need its defaultdict, or other subclass of dict."""
    if isinstance(original, dict) and type(original) is not dict:
        with ignoring(Exception):  # unless each env cannot be given a copy of that
            copy.deepcopy(result := copy.copy(original))
            for key, item in items.items():
                result[key] = item
            return result
    return items


def _is_inline(text: str) -> bool:
    return text.lstrip().startswith(("{", "[")) and not os.path.exists(text)


def _without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is given twice.")
        result[key] = value
    return result


def _parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"{where} is not valid JSON: {error.msg}.") from None
    except UnicodeDecodeError as error:
        raise _not_text(error.object, error.start) from None
    except RecursionError:
        raise ValueError("it is nested too deeply.") from None


def _not_text(data: bytes, position: int) -> ValueError:
    line = data.count(b"\n", 0, position) + 1
    return ValueError(f"line {line} is not UTF-8 text. Save the file as UTF-8.")


def _parse_yaml(data: bytes) -> Any:
    try:
        import yaml
    except ModuleNotFoundError:
        raise ValueError(
            'YAML needs PyYAML. Use JSON, or in a checkout of mpsampler run: pip install ".[train]"'
        ) from None

    def parts(node: yaml.Node) -> tuple[int, Iterable[Any]]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), ()
        is_mapping = isinstance(node, yaml.MappingNode)
        return 1, itertools.chain.from_iterable(node.value) if is_mapping else node.value

    class Loader(yaml.SafeLoader):
        def construct_document(self, node: yaml.Node) -> Any:
            _check_expansion(node, parts)  # first, since expanding "<<" copies what it merges
            return super().construct_document(node)

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            # Checked before "<<" is expanded, since overriding a merged key is no mistake.
            node = super().compose_mapping_node(anchor)
            _without_duplicates((k.value, v) for k, v in node.value if isinstance(k.value, str))
            return node

    # PyYAML follows YAML 1.1, in which 1e-4 is text.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER, list("-+.0123456789"))
    try:
        return yaml.load(data, Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line} is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise _not_text(data, error.position) from None
    except RecursionError:
        raise ValueError("it is nested too deeply.") from None
