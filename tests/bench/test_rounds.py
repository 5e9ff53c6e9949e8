"""The method: order of windows, failures, idle contenders, and the limit's loop."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness.process import BenchProcess, shared_launchers
from mpsampler.bench.harness.rounds import Contender, busy_cores, measure
from mpsampler.bench.harness.task import Task
from mpsampler.bench.harness.text import describe_result
from mpsampler.bench.harness.usage import cpu_seconds, memory_bytes
from mpsampler.bench.workloads.limit import BareLoop
from mpsampler.ipc.memory.segments import Segment

from .doubles import Crasher, Journal, LoggingEnv, Spinner, Straggler, VersionPolicy, report


def test_contenders_stay_alive_and_alternate_around_the_reference(tmp_path):
    path = tmp_path / "journal"
    reference, first, second = measure(
        [
            Contender("R", [partial(Journal, path, "R")]),
            Contender("A", [partial(Journal, path, "A")], versus="R"),
            Contender("B", [partial(Journal, path, "B")], versus="R", times=4, peer=True),
        ],
        rounds=3,
        seconds=0.01,
    )
    names, pids = zip(*(line.split() for line in path.read_text().splitlines()), strict=True)
    assert "".join(names[-9:]) == "ARB" + "BRA" + "ARB"
    assert len(set(pids)) == 3
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
    ratios = sorted(b / (4 * r) for b, r in zip(second.rates, reference.rates, strict=True))
    assert second.ratio.median == pytest.approx(ratios[1])
    assert (first.ratio.better, second.ratio.better) == ("higher", None)


@pytest.mark.slow
def test_crashed_peer_is_shown_with_the_reason_and_a_busy_one_with_a_warning(tmp_path):
    rows = measure(
        [
            Contender("quiet", [partial(Journal, tmp_path / "journal", "quiet")]),
            Contender("crasher", [Crasher], versus="quiet", optional=True),
            Contender("spinner", [Spinner], versus="quiet"),
        ],
        rounds=3,
        seconds=0.2,
    )
    assert rows[1].not_run == "its process exited with code 7: out of luck"
    result = report(1.0).results[0]
    result.rows[:] = rows
    before, after = describe_result(result).split("spinner")
    assert "not run: its process exited" in before
    assert "WARNING" not in before
    assert "WARNING" in after


@pytest.mark.slow
def test_next_window_waits_for_work_that_outlasts_a_call(tmp_path, monkeypatch):
    # Long enough that a busy machine gives the straggler some CPU in every wait.
    monkeypatch.setattr("mpsampler.bench.harness.rounds._QUIET_SECONDS", 0.4)
    path = tmp_path / "journal"
    contenders = [
        Contender("R", [partial(Journal, path, "R")]),
        Contender("S", [partial(Straggler, path, "S")], versus="R"),
    ]
    measure(contenders, rounds=1, seconds=0.6)
    assert path.read_text().split()[::2][-3:] == ["S", "rested", "R"]


def test_crash_of_a_required_contender_ends_the_workload():
    with pytest.raises(BenchError, match="limit: its process exited with code 7"):
        measure([Contender("limit", [Crasher])], rounds=1)


def test_limit_counts_each_step_once_and_resets_finished_envs(tmp_path):
    log = tmp_path / "log"
    loop = BareLoop(Task(partial(LoggingEnv, log), VersionPolicy, envs_per_worker=3), 0)
    steps = sum(loop.window(time.perf_counter(), 0.001).steps for _ in range(5))
    assert steps == log.stat().st_size >= 15


def test_memory_counts_a_reserved_segment_once():
    size, processes = 64 * 2**20, [psutil.Process()]
    before = memory_bytes(processes)
    segment = Segment.create(size)
    with open(os.dup(segment.handle), "wb"):
        assert memory_bytes(processes) - before == pytest.approx(size, rel=0.1)


def test_memory_counts_once_what_forked_processes_share():
    size = 64 * 2**20

    def fork_three_times(_):
        for _ in range(3):
            multiprocessing.get_context("fork").Process(target=signal.pause).start()

    with BenchProcess(lambda: b"x" * size) as process:
        process.receive()
        alone = memory_bytes(process.processes())
        process.send(fork_three_times)
        process.receive()
        assert len(process.processes()) == 4
        assert size < alone < memory_bytes(process.processes()) < alone + size


def test_busy_cores_are_computing_processes_that_end_with_the_block():
    before = set(psutil.Process().children(recursive=True))
    with busy_cores(2):
        started = set(psutil.Process().children(recursive=True)) - before
        spinning = [each for each in started if not each.children()]
        assert len(spinning) == 2
        for each in spinning:
            used = cpu_seconds([each])
            while cpu_seconds([each]) < used + 0.05:
                time.sleep(0.01)
    assert not any(each.is_running() for each in started)


def test_process_of_a_killed_benchmark_ends_and_leaves_no_files(tmp_path):
    script = (
        "import os; from mpsampler.bench.harness.process import BenchProcess\n"
        "process = BenchProcess(object); process.receive()\n"
        "print(process.processes()[0].pid, flush=True); os.kill(os.getpid(), 9)"
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(run.stdout))
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    assert list(tmp_path.iterdir()) == []


def test_processes_that_share_a_launcher_have_its_imports_and_nothing_of_each_other():
    def visit(_):
        visited = hasattr(sys, "visited")
        sys.visited = True
        return "wave" in sys.modules, visited, psutil.Process().parent().ppid()

    answers = []
    with shared_launchers():
        for _ in range(2):
            with BenchProcess(object, ("wave", "a_module_that_is_absent")) as process:
                process.receive()
                process.send(visit)
                answers.append(process.receive())
    launcher = answers[0][2]
    assert answers == [(True, False, launcher)] * 2
    assert not psutil.pid_exists(launcher)


def test_error_without_a_message_says_where_it_was_raised():
    def unfinished():
        raise NotImplementedError

    with BenchProcess(unfinished) as process, pytest.raises(BenchError) as caught:
        process.receive()
    assert "NotImplementedError in unfinished (" in str(caught.value)
