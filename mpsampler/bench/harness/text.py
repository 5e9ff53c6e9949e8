"""Results as text for the terminal."""

import statistics

from mpsampler.bench.harness.compare import Change
from mpsampler.bench.harness.results import Figure, Result, Row

__all__ = ["describe_change", "describe_layout", "describe_result"]

_IDLE_CPU_WARNING = 0.02


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == 0 else f"{value:.2f}"


def _spread(figure: Figure) -> str:
    quartiles = f" ({_number(figure.low)}-{_number(figure.high)})" if figure.rounds > 1 else ""
    return _number(figure.median) + quartiles


def _target(figure: Figure) -> str:
    verdict = "MISSED" if figure.misses_target else "met"
    if figure.at_least is not None:
        return f"  target >= {figure.at_least:.2f}: {verdict}"
    if figure.at_most is not None:
        return f"  target <= {figure.at_most:g}: {verdict}"
    return ""


def _row_lines(row: Row, width: int) -> list[str]:
    if row.not_run is not None:
        return [f"  {row.name:<{width}}  not run: {row.not_run}"]
    line = f"  {row.name:<{width}}{statistics.median(row.rates):>12,.0f}"
    line += f"{1000 * row.details['call_seconds']:>10.2f}"
    if row.ratio:
        line += f"  {_spread(row.ratio)} of {row.ratio.unit}{_target(row.ratio)}"
    notes = [row.configuration, ", ".join(f"{key} {x:.0%}" for key, x in row.split.items())]
    if row.details["idle_cpu"] > _IDLE_CPU_WARNING:
        notes.append(f"WARNING: used {row.details['idle_cpu']:.0%} of a core in others' windows")
    return [line, *(f"      {note}" for note in notes if note)]


def describe_layout(result: Result) -> str:
    layout = f"{result.workers} x {result.envs_per_worker} envs, {result.steps:,} steps a call"
    return f"{layout}, policy on {result.device}" if result.device else layout


def describe_result(result: Result) -> str:
    width = max(len(row.name) for row in result.rows)
    lines = [
        f"{result.name}: {result.summary}; {describe_layout(result)}",
        f"  {'':<{width}}{'steps/s':>12}{'ms/call':>10}  ratio (quartiles)",
    ]
    for row in result.rows:
        lines += _row_lines(row, width)
    lines += [f"  {f.name}: {_spread(f)} {f.unit}{_target(f)}" for f in result.figures]
    return "\n".join(lines)


def describe_change(change: Change) -> str:
    return (
        f"  {change.workload}, {change.after.name}: {change.before.median:.2f} -> "
        f"{change.after.median:.2f} (noise {change.noise:.2f}) {'WORSE' if change.worse else 'ok'}"
    )
