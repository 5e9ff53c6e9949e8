"""Write the benchmark's results into docs/performance.rst, its plot, README.rst and the baseline.

\b
    python -m mpsampler.bench --workload all --peers --json results.json
    python scripts/performance_tables.py results.json

Only the text between ".. begin NAME" and ".. end NAME" is replaced, and what was not measured
becomes "n/a". If several files hold a figure, the last one wins. So a short run with the peers can
be followed by a longer one without.
"""

import re
import statistics
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness import storage
from mpsampler.bench.harness.plot import plot
from mpsampler.bench.harness.results import Report, Result, Row
from mpsampler.bench.peers import PEERS
from mpsampler.bench.workloads.caller import BARE_ENVS
from mpsampler.bench.workloads.selection import WORKLOADS
from mpsampler.bench.workloads.workload import PARENT, VECTOR_ENV

ROOT = Path(__file__).resolve().parent.parent
ENVS = ["cartpole", "cheetah", "pixels", "pong"]
SYNC, ASYNC = "gymnasium SyncVectorEnv", "gymnasium AsyncVectorEnv"
BASELINE = [
    "default",
    "cartpole",
    "cheetah",
    "pixels",
    "small-calls",
    "uneven",
    "fixed-cartpole",
    "caller-cpu",
]
ABSENT = "n/a"


class Results:
    """Each figure as text, or ``ABSENT`` if it was not measured."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self.all = [result for report in reports for result in report.results]
        self.by_name = {result.name: result for result in self.all}
        self.quoted: set[str] = set()
        """The workloads that have been asked for."""

    def row(self, workload: str, name: str, beside: str | None = None) -> Row | None:
        """From the latest run of the workload that has it, and has the row ``beside`` too."""
        self.quoted.add(workload)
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
        self.quoted.add(workload)
        figures = self.by_name[workload].figures if workload in self.by_name else []
        found = (f"{f.median:,.{digits}f}" for f in figures if f.name.startswith(start))
        return next(found, ABSENT)

    def size(self, workload: str, field: str) -> str:
        result = self.by_name.get(workload)
        return f"{getattr(result, field):,}" if result else ABSENT

    def envs(self, workload: str) -> str:
        result = self.by_name.get(workload)
        return f"{result.workers} x {result.envs_per_worker}" if result else ABSENT

    def sweep(self) -> list[Result]:
        """The latest run at each number of workers."""
        self.quoted.add("workers")
        latest = {result.workers: result for result in self.all if result.name == "workers"}
        return [latest[workers] for workers in sorted(latest)]


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, 100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def table(*rows: Sequence[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["=" * width for width in widths]
    lines = [rule, rows[0], rule, *rows[1:], rule]
    return "\n".join(" ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def across(label: str, cell: Callable[..., str], workload: str, *rows: str) -> list[str]:
    """A table's row, with a cell for each env. ``workload`` has ``{}`` for the env's name."""
    names = [workload.format(env).replace("small-calls-cartpole", "small-calls") for env in ENVS]
    return [label, *(cell(name, *rows) for name in names)]


def span(values: set[float]) -> str:
    return " to ".join(f"{value:g}" for value in sorted({min(values), max(values)}))


def machine(report: Report, r: Results) -> str:
    rounds = span({len(row.rates) for result in r.all for row in result.rows} - {0})
    seconds = span({result.turn_seconds for result in r.all})
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    return paragraph(
        f"The figures are medians of {rounds} rounds, with turns of {seconds} s, on an idle "
        f"machine ({', '.join(report.hardware.values())}), with {versions}."
    )


def sampler_table(r: Results) -> str:
    return table(
        ["Share of the limit", *ENVS],
        across("Workers x envs in each", r.envs, "{}"),
        across("Steps a call", r.size, "{}", "steps"),
        across("The limit, in steps/s", r.rate, "{}", "limit"),
        across("Fragments", r.ratio, "{}", "fragments"),
        across("Fragments, on ALE's vector env", r.ratio, "{}", "fragments, ALE's vector env"),
        across("Whole episodes", r.ratio, "{}", "whole episodes"),
        across("``stream``", r.ratio, "stream-{}", "stream"),
        across("One step of each env a call", r.ratio, "small-calls-{}", "fragments"),
        across("One worker, beside one bare loop", r.ratio, "one-worker-{}", "fragments"),
    )


def peers_table(r: Results) -> str:
    rows = [[*across(p, r.ratio, "{}", p), r.ratio("small-calls", p)] for p in PEERS]
    rows = [row for row in rows if set(row[1:]) != {ABSENT}] or [[ABSENT] * len(rows[0])]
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


def fixed_table(r: Results) -> str:
    rows = [
        ["Fixed actions", *ENVS],
        across("Bare env loops, in steps/s", r.rate, "fixed-{}", BARE_ENVS),
        across("``step``, as a share of those", r.ratio, "fixed-{}", VECTOR_ENV),
        across(f"``{PARENT}``, as a share of those", r.ratio, "fixed-{}", PARENT),
        across(
            "``recv`` of half the envs, as a multiple of ``step``",
            r.ratio,
            "fixed-{}",
            "recv and send",
        ),
    ]
    return table(*(row[:-1] for row in rows))  # there is none for Pong


def device_table(r: Results) -> str:
    devices = {result.device for result in r.by_name.values() if result.device}
    rows = [
        across(label, r.ratio, "device-{}", label.strip("`"))
        for label in (f"``{PARENT}``", f"``{VECTOR_ENV}``", *PEERS)
    ]
    if not devices:
        return "Nothing has been measured on a GPU."
    return table(
        [f"Share of bare env loops, policy on {' or '.join(sorted(devices))}", *ENVS],
        *(row for row in rows if set(row[1:]) != {ABSENT}),
    )


def many_workers(r: Results) -> str:
    cpu, start = partial(r.figure, "caller-cpu", digits=1), partial(r.figure, "start-up", digits=1)
    sentences = {
        "caller-cpu": f"With {r.size('caller-cpu', 'workers')} workers whose envs sleep, a step of "
        f"the vector env takes {cpu(VECTOR_ENV)} times the caller's CPU of a bare exchange, which "
        f"is one byte to each process and one back. With ``{PARENT}`` it takes {cpu(PARENT)} "
        "times. This work is not shared out, so it bounds what more cores can give.",
        "many-workers": "With envs that sleep 1 ms a step, a sampler's "
        f"{r.size('many-workers', 'workers')} workers each reach "
        f"{r.ratio('many-workers', 'all workers')} of the rate of one alone. The caller uses "
        f"{r.figure('many-workers', 'parent', 1)}% of a core.",
        "start-up": f"{r.size('start-up', 'workers')} workers with a torch policy give their first "
        f"batch after {start('all workers take')} s, which is {start('time')} times as long as one "
        "takes. The processes that the sampler starts hold "
        f"{start('all workers hold', digits=0)} MB, {start('memory')} times as much as for one.",
        "busy-*": "While other programs keep every core busy, the vector env has "
        f"{r.figure('busy-cartpole', VECTOR_ENV)} times the speed of the faster of gymnasium's two "
        f"on cartpole, and {r.figure('busy-cheetah', VECTOR_ENV)} times on cheetah. The actions "
        "are fixed.",
    }
    return definitions(sentences)


def other_vector_envs(r: Results) -> dict[str, str]:
    spread = partial(r.ratio, "vector-env-spread")
    peers = [name for name in ("SuperSuit", "AgileRL") if spread(name) != ABSENT]

    def on_each(name: str) -> str:
        first, second, third = (r.ratio(f"tianshou-{env}", name) for env in ENVS if env != "pixels")
        return f"{first}, {second} and {third}"

    return {
        "vector-env-spread": f"On {r.envs('vector-env-spread')} envs of MPE's simple_spread with "
        f"fixed actions, ``{VECTOR_ENV}`` has {spread(VECTOR_ENV)} times the speed of a plain "
        f"loop, and ``MultiAgentVectorEnv`` {spread('MultiAgentVectorEnv')} times."
        + "".join(f" {name}'s vector env has {spread(name)} times." for name in peers),
        "tianshou-*": "Under Tianshou's ``Collector`` with fixed actions, our vector env has "
        f"{on_each(VECTOR_ENV)} times the speed of its ``SubprocVectorEnv`` on cartpole, cheetah "
        f"and pong. Its ``ShmemVectorEnv`` has {on_each('ShmemVectorEnv')} times. The workers and "
        f"envs are {r.envs('tianshou-cartpole')}, and {r.envs('tianshou-pong')} on pong.",
    }


def envpool_table(r: Results) -> str:
    workloads = ["vector-32", "vector-512", "vector-cheetah"]
    rows = {
        "mpsampler, fragments": "fragments",
        "EnvPool with its best number of threads": "EnvPool (best threads)",
        "EnvPool, synchronous": "EnvPool (synchronous)",
    }
    return table(
        ["Multiple of EnvPool", *workloads],
        ["Workers x envs in each", *map(r.envs, workloads)],
        *([label, *(r.ratio(each, row) for each in workloads)] for label, row in rows.items()),
    )


def definitions(sentences: dict[str, str]) -> str:
    return "\n\n".join(f"``{name}``\n{paragraph(text, '    ')}" for name, text in sentences.items())


def in_general(result: Result) -> str:
    """The ratios and figures of a workload that has no table or sentence of its own."""
    ratios = [row.ratio for row in result.rows if row.ratio]
    parts = [f"{each.name}: {each.median:.2f} times {each.unit}" for each in ratios]
    parts += [f"{each.name}: {each.median:.2f} {each.unit}" for each in result.figures]
    return f"{result.summary}. {'; '.join(parts)}."


def other_workloads(r: Results) -> str:
    """Call it last: it takes the workloads that nothing else has quoted."""
    parent, workers = PARENT, 'inference="workers"'
    waiting = partial(r.figure, "waiting")
    sentences = other_vector_envs(r) | {
        "first-ready": "Eight envs sleep 1 ms a step, except one that sleeps 4 ms. Taking the "
        f"first four that are ready gives {r.ratio('first-ready', 'recv and send')} times the "
        "steps of waiting for all, and taking the first two gives "
        f"{r.ratio('first-ready', 'in batches of a quarter')} times.",
        "overlap": "A learner waits as long as sampling takes. With ``submit`` the loop is "
        f"{r.figure('overlap', 'submit')} times as fast as doing the two in turn, "
        "where 2 is the most.",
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
        "includes the previous batch, which the caller still holds, and for whole episodes the "
        "steps that workers stage.",
        "replay-*": "``ReplayBuffer`` takes fragments of 16 steps. With 17 floats a step, it adds "
        f"at {r.ratio('replay-vectors', 'add')} times the speed of SB3's buffer, and samples 256 "
        f"at {r.ratio('replay-vectors', 'sample 256')} times. With stacks of four 84 x 84 frames, "
        f"it adds at {r.ratio('replay-frames', 'add')} times, and samples 32 at "
        f"{r.ratio('replay-frames', 'sample 32')} times.",
        "population": "256 candidates play episodes of 10 to 1,000 steps. With ``parameters``, "
        f"workers are in an episode for {r.figure('population', 'parameters=')} of their time. "
        f"With one candidate for each worker and call it is {r.figure('population', 'one for')}.",
        "waiting": f"{r.envs('waiting')} envs whose steps wait for uneven times play an episode "
        f"each, with ``concurrent_envs``. On threads the call takes {waiting('threads')} times "
        f"the slowest episode's own time, and on an event loop {waiting('event loop')} times. With "
        f"``{parent}`` it takes {waiting('threads, ')} and {waiting('event loop, ')} times.",
    }
    rest = [name for name in WORKLOADS if name in r.by_name and name not in {"default", *r.quoted}]
    return definitions(sentences | {name: in_general(r.by_name[name]) for name in rest})


def headline(report: Report, r: Results) -> str:
    others = [peer for peer in PEERS if peer not in (SYNC, "EnvPool")]
    ran = [peer.split()[0] for peer in others if any(r.row(env, peer) for env in ENVS)]
    introduction = paragraph(
        "This table compares steps per second with gymnasium's ``SyncVectorEnv``, on "
        f"{report.hardware.get('cores', ABSENT)}, with {r.size('cartpole', 'envs_per_worker')} "
        "envs for each worker and a small torch policy. "
        f"The other Python samplers are those of {', '.join(dict.fromkeys(ran)) or ABSENT}."
    )
    return f"{introduction}\n\n" + table(
        ["Multiple of ``SyncVectorEnv``", "CartPole", "HalfCheetah", "Cheap frames", "Pong"],
        across("``MultiprocessingSampler``", r.best_over_sync, "{}", "fragments"),
        across(f"``{VECTOR_ENV}``", r.best_over_sync, "vector-env-{}", VECTOR_ENV),
        across("Best of the other Python samplers", r.best_over_sync, "{}", *others),
        across("EnvPool, on its own C++ envs", r.best_over_sync, "{}", "EnvPool"),
    )


def filled(page: Path, blocks: dict[str, str]) -> str:
    text = page.read_text()
    for name, block in blocks.items():
        found = re.search(rf"^\.\. begin {name}\n(.*)^\.\. end {name}$", text, re.M | re.S)
        if not found:
            raise click.ClickException(f'{page} lacks ".. begin {name}" or ".. end {name}".')
        text = f"{text[: found.start(1)]}\n{block}\n\n{text[found.end(1) :]}"
    return text


def draw(report: Report, results: Results, path: Path) -> None:
    def without_target(row: Row) -> Row:
        return replace(row, ratio=row.ratio and replace(row.ratio, at_least=None))

    runs = [[run for run in reversed(results.all) if run.name == name] for name in ENVS]
    shown = [max(own, key=lambda run: len(run.rows)) for own in runs if own]  # the one with peers
    shown = [replace(result, rows=list(map(without_target, result.rows))) for result in shown]
    if len(sweep := results.sweep()) > 1:
        shown += sweep
    if not shown:
        raise click.ClickException("These results lack the main workloads: run --workload all.")
    plot(replace(report, results=shown), path)


def baseline(report: Report, results: Results) -> Report:
    """The workloads that ``pytest -m bench`` runs, which it does without the peers."""
    kept = [results.by_name[name] for name in BASELINE if name in results.by_name]
    return replace(
        report,
        results=[
            replace(result, rows=[replace(row, series={}) for row in result.rows if not row.peer])
            for result in kept
        ],
    )


@click.command(help=__doc__)
@click.argument("paths", metavar="RESULTS.json...", nargs=-1, required=True, type=Path)
@click.option("--root", type=Path, default=ROOT, help="The checkout.  [default: this one]")
def main(paths: tuple[Path, ...], root: Path) -> None:
    try:
        reports = [storage.load(path) for path in paths]
    except BenchError as error:
        raise click.ClickException(str(error)) from None
    # Only a run that uses the GPU names it.
    hardware = {key: value for report in reports for key, value in report.hardware.items()}
    if not all(report.hardware.items() <= hardware.items() for report in reports):
        raise click.ClickException("These results come from different machines.")
    versions = {key: value for report in reports for key, value in report.versions.items()}
    report, results = Report(hardware, versions, []), Results(reports)
    draw(report, results, root / "docs/performance.png")
    blocks = {
        "machine": machine(report, results),
        "sampler": sampler_table(results),
        "peers": peers_table(results),
        "vector-env": vector_env_table(results),
        "fixed": fixed_table(results),
        "device": device_table(results),
        "many": many_workers(results),
        "envpool": envpool_table(results),
        "others": other_workloads(results),
    }
    pages = {"docs/performance.rst": blocks, "README.rst": {"headline": headline(report, results)}}
    texts = {root / name: filled(root / name, own) for name, own in pages.items()}
    for page, text in texts.items():
        page.write_text(text)
    if (renewed := baseline(report, results)).results:
        storage.save(renewed, root / "tests/bench/baseline.json")
    wanted = [name for name, workload in WORKLOADS.items() if not workload.task.device]
    if missing := [name for name in wanted if name not in results.by_name]:
        click.echo(f"Not measured: {', '.join(missing)}", err=True)


if __name__ == "__main__":
    main()
