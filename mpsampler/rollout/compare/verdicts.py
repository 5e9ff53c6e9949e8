"""The differences between agents, in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from mpsampler.rollout.compare.results import Comparison, format_number
from mpsampler.rollout.compare.statistics import FEWEST_RUNS


def shown_differences(comparison: Comparison, most: int) -> list[dict[str, Any]]:
    """The differences between groups, then between agents, except those that the former cover.

    Where an env has more than ``most`` of a kind, only those of its best are kept.
    """
    groups = {row["name"]: row["group"] for row in comparison}
    with_groups = {row["env"] for row in comparison.differences if row["kind"] == "groups"}
    by_table: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in comparison.differences:
        covered = row["kind"] == "agents" and row["env"] in with_groups
        if not (covered and groups[row["a"]] and groups[row["b"]]):
            by_table.setdefault((row["kind"], row["env"]), []).append(row)
    return [
        row
        for _, rows in sorted(by_table.items(), key=lambda item: item[0][0] != "groups")
        for row in rows
        if len(rows) <= most or row["a"] == rows[0]["a"]
    ]


def answer(row: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> str:
    """Whether ``a`` is better than ``b``."""
    if row["better"] is not None:
        return "Yes"
    if row["kind"] == "groups":
        runs = [g["runs"] for g in groups if g["env"] == row["env"] and g["group"] in _pair(row)]
        if min(runs) < FEWEST_RUNS:
            return f"Too few runs to say; it takes {FEWEST_RUNS} each"
    if row["ci_low"] is None:
        return "Too few episodes to say"
    return "Cannot tell" if row["wins"] or row["losses"] else "No: the returns are the same"


def interval(row: Mapping[str, Any]) -> str:
    if row["ci_low"] is None:
        return "none"
    return f"{format_number(row['ci_low'])} to {format_number(row['ci_high'])}"


def _pair(row: Mapping[str, Any]) -> tuple[str, str]:
    return row["a"], row["b"]
