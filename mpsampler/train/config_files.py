"""Reading JSON and YAML as people save them, and merging what was read."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

__all__ = ["merge", "read_config", "read_data_file"]

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


def merge(base: Mapping[Any, Any], overrides: Mapping[Any, Any]) -> dict[Any, Any]:
    """``overrides`` laid over ``base``, dict by dict. The result shares no dict or list."""
    result = {key: _copy(value) for key, value in base.items()}
    for key, value in overrides.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merge(result[key], value) if both else _copy(value)
    return result


def read_data_file(path: str | os.PathLike[str]) -> Any:
    """The contents of a JSON or YAML file.

    Raises:
        ValueError: With one line that names the file and the mistake.
    """
    try:
        text, suffix = _decode(Path(path).read_bytes()), Path(path).suffix.lower()
        is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and _is_inline(text))
        return _parse_json(text) if is_json else _parse_yaml(text)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}.") from None
    except RecursionError:
        raise ValueError(f"{path}: it is nested too deeply.") from None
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
        return merge(value, {})
    return [_copy(item) for item in value] if isinstance(value, list) else value


def _is_inline(text: str) -> bool:
    return text.lstrip().startswith(("{", "[")) and not os.path.exists(text)


def _decode(data: bytes) -> str:
    # JSON's rule, a BOM or the place of the zero bytes, holds for any text that starts in ASCII.
    try:
        text = codecs.decode(data, json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 or UTF-16. Save the file as UTF-8.") from None
    return re.sub("\r\n?", "\n", text).lstrip("\ufeff")


def _without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is given twice.")
        result[key] = value
    return result


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"{where} is not valid JSON: {error.msg}.") from None


def _parse_yaml(text: str) -> Any:
    try:
        import yaml
    except ModuleNotFoundError:
        raise ValueError(
            'YAML needs PyYAML. Use JSON, or in a checkout of mpsampler run: pip install ".[train]"'
        ) from None

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            # Checked before "<<" is expanded, since overriding a merged key is no mistake.
            node = super().compose_mapping_node(anchor)
            _without_duplicates((k.value, v) for k, v in node.value if isinstance(k.value, str))
            return node

    # PyYAML follows YAML 1.1, in which 1e-4 is text.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER, list("-+.0123456789"))
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML: {error}") from None
