"""The command line, as a user meets it."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import gymnasium
import pytest
from click.testing import CliRunner

import mpsampler as mps
from mpsampler.bench.cli import main
from mpsampler.bench.harness import storage
from mpsampler.bench.harness.results import Report
from mpsampler.bench.harness.rounds import measure
from mpsampler.bench.tune import tune
from mpsampler.bench.workloads.custom import custom_workload, probe
from mpsampler.bench.workloads.selection import select

from .doubles import SAMPLE, report

TINY = ["--workers", "1", "--envs-per-worker", "2", "--rounds", "1", "--seconds", "0.01"]
OPTIONAL = ["torch", "envpool", "stable_baselines3", "torchrl", "tianshou", "matplotlib", "mujoco"]


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bench(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def refusal(*arguments):
    """The one line of a command that stops before it measures."""
    outcome = bench(*arguments)
    assert outcome.exit_code == 2
    (line,) = outcome.output.splitlines()
    return line


def test_default_run_needs_no_optional_package_and_fails_on_a_fallen_ratio(tmp_path):
    for package in OPTIONAL:
        (tmp_path / f"{package}.py").write_text("raise SystemExit('imported ' + __name__)")
    storage.save(report(1e6), tmp_path / "old.json")
    command = [
        "-m",
        "mpsampler.bench",
        "--rounds",
        "1",
        "--seconds",
        "0.01",
        "--compare",
        "old.json",
        "--json",
        "n.json",
    ]
    run = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "")
    assert re.search(r"default, fragments: .* WORSE", run.stdout)
    assert re.search(r"env \d+%, policy \d+%, update \d+%, transport \d+%, idle \d+%", run.stdout)
    (result,) = storage.load(tmp_path / "n.json").results
    assert (result.workers, result.envs_per_worker) == (1, 2)
    assert [row.name for row in result.rows] == ["limit", "fragments", "whole episodes"]


@pytest.mark.slow
def test_named_env_passes_a_lower_baseline_and_leaves_only_what_was_asked_for(tmp_path):
    storage.save(report(1e-6, name="HalfCheetah-v5"), tmp_path / "old.json")
    outcome = bench("--env", "HalfCheetah-v5", *TINY, "--compare", "old.json", "--plot", "p.svg")
    assert outcome.exit_code == 0, outcome.output
    assert re.search(r"HalfCheetah-v5, fragments: .* ok", outcome.output)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old.json", "p.svg"]


@pytest.mark.slow
def test_plain_atari_id_is_found():
    found = probe("ALE/Pong-v5")
    assert found.step_bytes > 210 * 160 * 3
    # ALE's vector env preprocesses its frames, so it is not the same env.
    assert not found.has_vector_env


def test_env_from_the_users_folder_can_read_its_files(tmp_path, monkeypatch):
    (tmp_path / "entry.txt").write_text("gymnasium.envs.toy_text:BlackjackEnv")
    (tmp_path / "mine.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', open('entry.txt').read())"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert not probe("mine:Mine-v0").random_actions


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Missions", "OnlyLegalMoves", "Switches", "make_tictactoe", "make_vector_cartpole"]
)
def test_env_that_the_mlp_cannot_play_is_measured_with_random_actions(name):
    workload = custom_workload(f"tests.bench.doubles:{name}", 1, 2)
    # The second contender is the same sampler in processes, which one case covers.
    count = 2 if name == "Missions" else 1
    contenders = workload.contenders(replace(workload.task, steps=40))[:count]
    rows = measure(contenders, rounds=1, seconds=0.01)
    assert workload.summary == "random actions"
    assert [row.rates[0] > 0 for row in rows] == [True] * count


def test_unknown_env_is_one_line():
    assert "--env NoSuchEnv-v0: Unknown env id" in refusal("--env", "NoSuchEnv-v0")


def test_unknown_workload_is_one_line_that_lists_the_known_ones():
    assert "no workload 'steam-*'; choose from default, " in refusal("--workload", "steam-*")


def test_pattern_selects_each_workload_once():
    chosen = select(["stream-*", "stream-pixels"], None, None, None, None)
    assert [each.name for each in chosen] == ["stream-cartpole", "stream-cheetah", "stream-pixels"]


@pytest.mark.slow
def test_tune_prints_a_call_that_works():
    lines = []
    result, call = tune("CartPole-v1", 1, 64, 1, lines.append, seconds=0.01)
    assert result.turn_seconds == 0.01
    assert len(lines) == len(result.rows) == 2
    env = gymnasium.make("CartPole-v1")
    policy = mps.MLPPolicy(env.observation_space, env.action_space)
    with eval(call, {"mps": mps, "gymnasium": gymnasium, "policy": policy}) as sampler:
        assert len(sampler.obtain_samples(0, 128, None).rewards) == 128


def test_layout_follows_the_cores():
    script = (
        "from mpsampler.ipc.process import resources; resources.usable_cpus = lambda: 48\n"
        "from mpsampler.bench.workloads.selection import select\n"
        "for w in select(['pixels', 'uneven', 'start-up', 'workers'], None, None, None, None):\n"
        "    print(w.task.workers, w.task.steps // w.task.total_envs, end=', ')"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == "48 42, 48 256, 16 1, 1 64, 2 64, 4 64, 8 64, 16 64, 32 64, 48 42, "


@pytest.mark.slow
def test_sweep_is_saved_drawn_and_compared_at_each_number_of_workers(tmp_path):
    old = [report(1e-6, name="default by workers", workers=n).results[0] for n in (1, 2)]
    storage.save(Report({}, {}, old), tmp_path / "old.json")
    outputs = "--json", "new.json", "--plot", "p.svg", "--compare", "old.json"
    outcome = bench("--workload", "default", "--sweep", *TINY, "--workers", "2", *outputs)
    assert outcome.exit_code == 0, outcome.output
    assert len(re.findall(r"default by workers, fragments: .* ok", outcome.output)) == 2
    assert [result.workers for result in storage.load(tmp_path / "new.json").results] == [1, 2]
    assert "workers and cores" in (tmp_path / "p.svg").read_text()


def test_device_chooses_the_workloads_that_have_one():
    def devices(names, device, baseline=None):
        chosen = select(names, None, None, None, baseline, device=device)
        return {each.name: each.task.device for each in chosen if each.task.device}

    on_gpu = {f"device-{env}": "cuda" for env in ("cartpole", "cheetah", "pixels", "pong")}
    assert devices([], "cuda") == devices(["all"], "cuda") == on_gpu
    assert devices(["all"], None) == {}
    assert devices(["device-pong"], None) == {"device-pong": "cpu"}
    baseline = Report({}, {}, [replace(report(1, name="device-pong").results[0], device="cuda")])
    assert devices([], None, baseline) == {"device-pong": "cuda"}


def test_device_with_no_workload_that_uses_it_is_one_line():
    assert "none of them is chosen" in refusal("--workload", "cartpole", "--device", "cuda")


@pytest.mark.slow
def test_cuda_without_a_gpu_is_one_line(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "finds no CUDA device" in refusal("--device", "cuda")


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_turn_of_no_usable_length_is_refused(seconds):
    outcome = bench("--seconds", seconds)
    assert outcome.exit_code == 2
    assert "--seconds" in outcome.output


def test_tune_needs_an_env():
    assert "--tune needs --env" in bench("--tune").output


def changed_sample(old, new):
    text = json.dumps(json.loads(SAMPLE.read_text()))
    assert old in text
    return text.replace(old, new, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(None, "cannot read old.json: No such file", id="missing"),
        pytest.param("", "is not valid JSON", id="empty"),
        pytest.param("[1]", "is not a benchmark report", id="other"),
        pytest.param('{"format_version": 2}', "upgrade mpsampler", id="newer"),
        pytest.param('{"format_version": 1}', "damaged: hardware is missing", id="hollow"),
        pytest.param(
            ('"median": ', '"median": NaN, "was": '),
            "results[0].rows[1].ratio.median should be a finite number",
            id="nan",
        ),
        pytest.param(('"default"', '"retired"'), "no ratio in common", id="unknown workload"),
    ],
)
def test_bad_baseline_is_one_line(tmp_path, content, message):
    if content is not None:
        text = content if isinstance(content, str) else changed_sample(*content)
        (tmp_path / "old.json").write_text(text)
    assert message in refusal("--compare", "old.json")


def test_baseline_of_another_layout_is_one_line():
    assert "no ratio in common" in refusal("--compare", str(SAMPLE), "--workers", "7")


@pytest.mark.parametrize(
    "arguments",
    [("--json", "file/x.json"), ("--json", "."), ("--plot", "file/x.png"), ("--plot", "x")],
)
def test_unwritable_output_is_one_line(tmp_path, arguments):
    (tmp_path / "file").touch()
    assert "cannot write" in refusal(*arguments)


def test_refused_run_leaves_outputs_as_they_were(tmp_path):
    (tmp_path / "kept.json").write_text("earlier results")
    refusal("--json", "kept.json", "--plot", "x.bad")
    refusal("--json", "new.json", "--plot", "x.bad")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier results"]


@pytest.mark.parametrize(
    ("package", "arguments", "extra"),
    [("matplotlib", ("--plot", "x.png"), "plot"), ("torch", ("--workload", "pixels"), "torch")],
)
def test_missing_extra_names_its_install_command(monkeypatch, package, arguments, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert f'pip install ".[{extra}]"' in refusal(*arguments)
