"""Write the benchmark's results into docs/performance.rst, its plot, and README.rst.

\b
    python -m mpsampler.bench --workload all --peers --rounds 3 --json results.json
    python scripts/performance_tables.py results.json

Only the text between ".. begin NAME" and ".. end NAME" is replaced. If several files hold a
figure, the last one wins. So a short run with the peers can be followed by a longer one without.
"""

import re
import statistics
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import click

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness import storage
from mpsampler.bench.harness.plot import plot
from mpsampler.bench.harness.results import Report, Row
from mpsampler.bench.peers import PEERS
from mpsampler.bench.workloads.selection import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
ENVS = ["cartpole", "cheetah", "pixels", "pong"]
SYNC, ASYNC = "gymnasium SyncVectorEnv", "gymnasium AsyncVectorEnv"
VECTOR_ENV = "MultiprocessingVectorEnv"
ABSENT = "n/a"


class Results:
    """Each figure as text, or ``ABSENT`` if it was not measured."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self.all = [result for report in reports for result in report.results]
        self.by_name = {result.name: result for result in self.all}

    def row(self, workload: str, name: str, beside: str | None = None) -> Row | None:
        """From the latest run of the workload that has it, and has the row ``beside`` too."""
        for result in reversed(self.all):
            rows = {row.name: row for row in result.rows if row.rates}
            if result.name == workload and {name, beside or name} <= rows.keys():
                return rows[name]
        return None

    def rate(self, workload: str, name: str) -> str:
        row = self.row(workload, name)
        return f"{statistics.median(row.rates):,.0f}" if row else ABSENT

    def ratio(self, workload: str, name: str) -> str:
        row = self.row(workload, name)
        return f"{row.ratio.median:.2f}" if row and row.ratio else ABSENT

    def best_over_sync(self, workload: str, *names: str) -> str:
        ratios = [
            statistics.median(a / b for a, b in zip(row.rates, sync.rates, strict=True))
            for name in names
            if (row := self.row(workload, name, SYNC)) and (sync := self.row(workload, SYNC, name))
        ]
        return f"{max(ratios):.2f}" if ratios else ABSENT

    def milliseconds(self, workload: str, name: str) -> str:
        row = self.row(workload, name)
        return f"{1000 * row.details['call_seconds']:.0f}" if row else ABSENT

    def figure(self, workload: str, start: str, digits: int = 2) -> str:
        figures = self.by_name[workload].figures if workload in self.by_name else []
        return next((f"{f.median:.{digits}f}" for f in figures if f.name.startswith(start)), ABSENT)


def table(*rows: Sequence[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["=" * width for width in widths]
    lines = [rule, rows[0], rule, *rows[1:], rule]
    return "\n".join(" ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def across(label: str, cell: Callable[..., str], workload: str, *rows: str) -> list[str]:
    """A table's row, with a cell for each env. ``workload`` has ``{}`` for the env's name."""
    names = [workload.format(env).replace("small-calls-cartpole", "small-calls") for env in ENVS]
    return [label, *(cell(name, *rows) for name in names)]


def machine(report: Report, results: Results) -> str:
    counts = {len(row.rates) for result in results.all for row in result.rows} - {0}
    rounds = " to ".join(map(str, sorted({min(counts), max(counts)})))
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    hardware = ", ".join(report.hardware.values())
    text = f"The figures are medians of {rounds} rounds on an idle machine ({hardware}), "
    return textwrap.fill(f"{text}with {versions}.", 100, break_on_hyphens=False)


def sampler_table(r: Results) -> str:
    return table(
        ["Share of the limit", *ENVS],
        across("The limit, in steps/s", r.rate, "{}", "limit"),
        across("Fragments", r.ratio, "{}", "fragments"),
        across("Fragments, on ALE's vector env", r.ratio, "{}", "fragments, ALE's vector env"),
        across("Whole episodes", r.ratio, "{}", "whole episodes"),
        across("``stream``, 2,048 steps a batch", r.ratio, "stream-{}", "stream"),
        across("One step of each env a call", r.ratio, "small-calls-{}", "fragments"),
        across("One worker, beside one bare loop", r.ratio, "one-worker-{}", "fragments"),
    )


def peers_table(r: Results) -> str:
    rows = [[*across(p, r.ratio, "{}", p), r.ratio("small-calls", p)] for p in PEERS]
    header = ["Share of the limit", *ENVS, "cartpole, one step a call"]
    width = len(header) - all(row[-1] == ABSENT for row in rows)
    return table(*(row[:width] for row in [header, *rows]))


def vector_env_table(r: Results) -> str:
    return table(
        ["Multiple of ``SyncVectorEnv``", *ENVS],
        across("``SyncVectorEnv``, in steps/s", r.rate, "vector-env-{}", SYNC),
        across(f"``{VECTOR_ENV}``", r.best_over_sync, "vector-env-{}", VECTOR_ENV),
        across("``AsyncVectorEnv``", r.best_over_sync, "vector-env-{}", ASYNC),
    )


def envpool_table(r: Results) -> str:
    workloads = ["vector-32", "vector-512", "vector-cheetah"]
    rows = {
        "mpsampler, fragments": "fragments",
        "EnvPool with its best number of threads": "EnvPool (best threads)",
        "EnvPool, synchronous": "EnvPool (synchronous)",
    }
    return table(
        ["Multiple of EnvPool with two threads", *workloads],
        *([label, *(r.ratio(each, row) for each in workloads)] for label, row in rows.items()),
    )


def other_workloads(r: Results) -> str:
    parent, workers = 'inference="parent"', 'inference="workers"'
    sentences = {
        "first-ready": "Eight envs sleep 1 ms a step, except one that sleeps 4 ms. Taking the "
        f"first four that are ready gives {r.ratio('first-ready', 'recv and send')} times the "
        "steps of waiting for all, and taking the first two gives "
        f"{r.ratio('first-ready', 'in batches of a quarter')} times.",
        "overlap": "A learner waits as long as sampling takes. With ``submit`` the loop is "
        f"{r.ratio('overlap', 'submit')} times as fast as with ``obtain_samples``.",
        "parent-overlap": f"A policy waits as long as the envs take. ``{parent}`` is "
        f"{r.ratio('parent-overlap', parent)} times as fast as bare loops that wait and step in "
        "turn.",
        "parent-memory": "With a model of 400 MB, all processes together grow by "
        f"{r.figure('parent-memory', parent)} times its size under ``{parent}``, and by "
        f"{r.figure('parent-memory', workers)} times under ``{workers}``.",
        "actor-critic": "On cartpole, ``ActorCriticPolicy`` reaches "
        f"{r.ratio('actor-critic', 'actor')} of the limit with only an actor, and "
        f"{r.ratio('actor-critic', 'actor and critic')} with a critic too. The limit runs the "
        "same networks in torch.",
        "uneven": 'One worker is four times slower. ``quota="balanced"`` reaches '
        f"{r.ratio('uneven', 'balanced, fragments')} of the limit with fragments and "
        f"{r.ratio('uneven', 'balanced, whole episodes')} with whole episodes. Fixed quotas reach "
        f"{r.ratio('uneven', 'fixed, whole episodes')} with whole episodes.",
        "many-workers": "With envs that sleep 1 ms a step, 32 workers reach "
        f"{r.ratio('many-workers', 'all workers')} of 32 times the rate of one. The parent uses "
        f"{r.figure('many-workers', 'parent', 1)}% of a core.",
        "multi-agent": "On MPE's simple_spread, fragments reach "
        f"{r.ratio('multi-agent', 'fragments')} of the limit, and whole episodes "
        f"{r.ratio('multi-agent', 'whole episodes')}.",
        "large-update": "A call with 100 MB of new parameters takes "
        f"{r.milliseconds('large-update', '100 MB to 1 worker')} ms with one worker, and "
        f"{r.milliseconds('large-update', '100 MB to 2 workers')} ms with two.",
        "scaling": f"Ten times the steps take {r.figure('scaling', 'fragments', 1)} times as long "
        f"with fragments, and {r.figure('scaling', 'whole', 1)} times with whole episodes.",
        "memory": f"On pixels, memory peaks at {r.figure('memory', 'fragments')} batches above "
        f"idle with fragments, and at {r.figure('memory', 'whole')} with whole episodes. That "
        "includes the previous batch, which the caller still holds.",
    }
    wrap = textwrap.TextWrapper(100, "    ", "    ", break_on_hyphens=False).fill
    measured = [name for name in sentences if name in r.by_name]
    return "\n\n".join(f"``{name}``\n{wrap(sentences[name])}" for name in measured)


def headline_table(r: Results) -> str:
    others = [peer for peer in PEERS if peer not in (SYNC, "EnvPool")]
    return table(
        ["Multiple of ``SyncVectorEnv``", "CartPole", "HalfCheetah", "Cheap frames", "Pong"],
        across("``MultiprocessingSampler``", r.best_over_sync, "{}", "fragments"),
        across(f"``{VECTOR_ENV}``", r.best_over_sync, "vector-env-{}", VECTOR_ENV),
        across("Best of the other Python samplers", r.best_over_sync, "{}", *others),
        across("EnvPool, on its own C++ envs", r.best_over_sync, "{}", "EnvPool"),
    )


def fill(page: Path, blocks: dict[str, str]) -> None:
    text = page.read_text()
    for name, block in blocks.items():
        found = re.search(rf"^\.\. begin {name}\n(.*)^\.\. end {name}$", text, re.M | re.S)
        if not found:
            raise click.ClickException(f'{page} lacks ".. begin {name}" or ".. end {name}".')
        text = f"{text[: found.start(1)]}\n{block}\n\n{text[found.end(1) :]}"
    page.write_text(text)


def draw(report: Report, results: Results, path: Path) -> None:
    def without_target(row: Row) -> Row:
        return replace(row, ratio=row.ratio and replace(row.ratio, at_least=None))

    runs = [[run for run in reversed(results.all) if run.name == name] for name in ENVS]
    shown = [max(own, key=lambda run: len(run.rows)) for own in runs if own]  # the one with peers
    shown = [replace(result, rows=list(map(without_target, result.rows))) for result in shown]
    if shown:
        plot(replace(report, results=shown), path)


@click.command(help=__doc__)
@click.argument("paths", metavar="RESULTS.json...", nargs=-1, required=True, type=Path)
@click.option("--root", type=Path, default=ROOT, help="The checkout.  [default: this one]")
def main(paths: tuple[Path, ...], root: Path) -> None:
    try:
        reports = [storage.load(path) for path in paths]
    except BenchError as error:
        raise click.ClickException(str(error)) from None
    if any(report.hardware != reports[0].hardware for report in reports):
        raise click.ClickException("These results come from different machines.")
    results = Results(reports)
    blocks = {
        "machine": machine(reports[-1], results),
        "sampler": sampler_table(results),
        "peers": peers_table(results),
        "vector-env": vector_env_table(results),
        "envpool": envpool_table(results),
        "others": other_workloads(results),
    }
    fill(root / "docs/performance.rst", blocks)
    fill(root / "README.rst", {"headline": headline_table(results)})
    draw(reports[-1], results, root / "docs/performance.png")
    # The page shows nothing of the default workload.
    if missing := [name for name in WORKLOADS if name not in {"default", *results.by_name}]:
        click.echo(f"Not measured: {', '.join(missing)}", err=True)


if __name__ == "__main__":
    main()
