"""The command line."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import click

from mpsampler.bench.errors import BenchError, require
from mpsampler.bench.harness import machine, storage
from mpsampler.bench.harness.compare import changes, counterpart
from mpsampler.bench.harness.process import shared_launchers
from mpsampler.bench.harness.results import Report, Result
from mpsampler.bench.harness.rounds import WINDOW_SECONDS
from mpsampler.bench.harness.text import describe_change, describe_result
from mpsampler.bench.peers import PEERS
from mpsampler.bench.tune import tune
from mpsampler.bench.workloads.selection import WORKLOADS, select
from mpsampler.bench.workloads.workload import Workload

__all__ = ["main"]

_WORSE, _FAILED = 1, 2
_COUNT = click.IntRange(min=1)
_PATH = click.Path(readable=False, path_type=Path)
_EPILOG = """\b
Examples:
  python -m mpsampler.bench --env Acrobot-v1 --tune
  python -m mpsampler.bench --workload cartpole --peers --json results.json
  python -m mpsampler.bench --workload 'stream-*' --rounds 5

\b
Workloads:
""" + "\n".join(f"  {each.name:<21}{each.summary}" for each in WORKLOADS.values())


class _Outputs:
    """Checked before anything is measured, and written after each workload so that none is lost."""

    def __init__(self, json_path: Path | None, plot_path: Path | None) -> None:
        self._json_path, self._plot_path = json_path, plot_path
        self.report = Report(
            machine.hardware(), machine.versions(peer.package for peer in PEERS.values()), []
        )
        if json_path:
            storage.check_writable(json_path)
        if plot_path:
            try:
                require(["matplotlib"])
            except BenchError as error:
                raise BenchError(f"--plot {error}") from None
            from mpsampler.bench.harness.plot import check_format

            check_format(plot_path)
            storage.check_writable(plot_path)

    def announce(self) -> None:
        click.echo(", ".join(self.report.hardware.values()))

    def add(self, result: Result) -> None:
        click.echo(f"\n{describe_result(result)}")
        self.report.results.append(result)
        if self._json_path:
            storage.save(self.report, self._json_path)
        if self._plot_path:
            from mpsampler.bench.harness.plot import plot

            plot(self.report, self._plot_path)


def _check_comparable(baseline: Report, path: Path, workloads: Sequence[Workload]) -> None:
    if not any(counterpart(baseline, each.name, each.task) for each in workloads):
        held = [f"{r.name} ({r.workers} x {r.envs_per_worker} envs)" for r in baseline.results]
        raise BenchError(
            f"{path} has no ratio in common with this run: it holds {', '.join(held) or 'nothing'}"
            "; choose the same --workload or --env, --workers and --envs-per-worker"
        )


@shared_launchers()
def _measure(
    workloads: Sequence[Workload], rounds: int, seconds: float, peers: bool, outputs: _Outputs
) -> int:
    status = 0
    for workload in workloads:
        start = time.perf_counter()
        try:
            result = workload.run(
                rounds, peers=peers, seconds=seconds, earlier=outputs.report.results
            )
        except BenchError as error:
            click.echo(f"Error: workload {workload.name}: {error}", err=True)
            status = _FAILED
        else:
            outputs.add(result)
            click.echo(f"  (measured in {time.perf_counter() - start:.0f} s)")
    return status


def _compare(baseline: Report, workloads: Sequence[Workload], report: Report) -> int:
    click.echo("\nAgainst the baseline:")
    if baseline.hardware != report.hardware:
        click.echo(f"  (it is from other hardware: {', '.join(baseline.hardware.values())})")
    status = 0
    for result in report.results:
        task = next(each.task for each in workloads if result.is_of(each.name, each.task))
        earlier = counterpart(baseline, result.name, task)
        found = changes(earlier, result) if earlier else []
        if not found:
            click.echo(f"  {result.name}: nothing to compare with")
            if earlier:
                status = _FAILED
        for change in found:
            click.echo(describe_change(change))
            status = max(status, _WORSE * change.worse)
    return status


@click.command(epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--workload",
    "names",
    multiple=True,
    metavar="NAME",
    help="A workload from the list below, a pattern with *, or 'all'. May be repeated.  "
    "[default: 'default', unless --env, --device or --compare is given]",
)
@click.option(
    "--env",
    "env_id",
    metavar="ID",
    help="Measure this env: a gymnasium id, MODULE:ID or MODULE:FACTORY.",
)
@click.option(
    "--workers",
    type=_COUNT,
    metavar="N",
    help="Worker processes.  [default: in most workloads, one for each usable core]",
)
@click.option(
    "--envs-per-worker",
    type=_COUNT,
    metavar="N",
    help="Envs in each worker.  [default: 16 in most workloads]",
)
@click.option(
    "--rounds",
    type=_COUNT,
    default=9,
    show_default=True,
    metavar="N",
    help="How many times each contender is timed.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 60, min_open=True),
    default=WINDOW_SECONDS,
    show_default=True,
    help="The length of a contender's turn in a round.",
)
@click.option(
    "--sweep",
    is_flag=True,
    help="Measure with 1, 2, 4... up to --workers workers, each time on as many cores. "
    "--plot then draws steps a second against workers.",
)
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    help="Run the workloads 'device-*', with the policy on this device in the caller. "
    "'all' includes them only with this option.",
)
@click.option("--peers", is_flag=True, help="Also measure the other libraries that are installed.")
@click.option("--tune", "tuning", is_flag=True, help="Print the fastest layout for --env.")
@click.option("--json", "json_path", type=_PATH, metavar="FILE", help="Save the results here.")
@click.option("--plot", "plot_path", type=_PATH, metavar="FILE", help="Draw them: png, svg, pdf.")
@click.option(
    "--compare",
    "baseline_path",
    type=_PATH,
    metavar="BASELINE.json",
    help="Exit with 1 if a ratio has fallen beyond its noise. Runs the baseline's workloads, "
    "unless others are named.",
)
def main(
    names: tuple[str, ...],
    env_id: str | None,
    workers: int | None,
    envs_per_worker: int | None,
    rounds: int,
    seconds: float,
    sweep: bool,
    device: str | None,
    peers: bool,
    tuning: bool,
    json_path: Path | None,
    plot_path: Path | None,
    baseline_path: Path | None,
) -> None:
    """Measure how fast mpsampler collects steps.

    The limit is the same number of processes, each running a bare loop of batched policy and
    env.step that stores and sends nothing. Contenders take turns, and a ratio is the median over
    the rounds.
    """
    if tuning and env_id is None:
        raise click.UsageError("--tune needs --env ID.")
    if tuning and (names or peers or baseline_path or sweep or device):
        raise click.UsageError(
            "--tune does not go with --workload, --peers, --compare, --sweep or --device."
        )
    if math.isnan(seconds):
        raise click.UsageError("--seconds must be a number.")
    status = 0
    try:
        baseline = storage.load(baseline_path) if baseline_path else None
        outputs = _Outputs(json_path, plot_path)
        if tuning and env_id is not None:
            result, call = tune(env_id, workers, envs_per_worker, rounds, click.echo, seconds)
            outputs.add(result)
            click.echo(f"\nFastest:\n  {call}")
            return
        workloads = select(
            names, env_id, workers, envs_per_worker, baseline, device=device, sweep=sweep
        )
        if baseline and baseline_path:
            _check_comparable(baseline, baseline_path, workloads)
        if any(workload.task.device == "cuda" for workload in workloads):
            outputs.report.hardware["gpu"] = machine.gpu()
        outputs.announce()
        status = _measure(workloads, rounds, seconds, peers, outputs)
        if baseline:
            status = max(status, _compare(baseline, workloads, outputs.report))
    except BenchError as error:
        click.echo(f"Error: {error}", err=True)
        status = _FAILED
    raise SystemExit(status)
