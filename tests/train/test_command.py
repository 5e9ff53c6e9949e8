"""``mpsampler train``."""

import csv
import errno
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mpsampler.cli import main
from mpsampler.train import ParameterTrainer, Trainer, describe_checkpoint, register_trainer
from mpsampler.train.runs.reports import Reports


def train(line, *more):
    return CliRunner().invoke(main, ["train", *line.split(), *more], catch_exceptions=False)


def column(name):
    with open("out/progress.csv", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


@pytest.fixture
def without_extras(monkeypatch):
    for name in "tensorboardX", "matplotlib.figure":
        monkeypatch.setitem(sys.modules, name, None)


def test_run_writes_results_events_a_curve_and_checkpoints():
    Path("a.yaml").write_bytes(b"\xef\xbb\xbfreward_per_iteration: 2e0\r\nevaluation_interval:\r\n")
    result = train(
        "--run MockParameter --out out --config a.yaml --stop-reward 9 --checkpoint-freq 2 --seed 7"
    )
    summary = describe_checkpoint(result.output.splitlines()[-1])
    assert (result.exit_code, summary["training_iteration"], summary["config"]["seed"]) == (0, 5, 7)
    assert sorted(p.name[-1] for p in Path("out").glob("checkpoint_*")) == ["2", "4", "5"]
    assert column("episode_reward_mean") == ["2.0", "4.0", "6.0", "8.0", "10.0"]
    events = EventAccumulator("out").Reload().Scalars("episode_reward_mean")
    assert [(event.step, event.value) for event in events] == [(10 * i, 2 * i) for i in range(1, 6)]
    assert Path("out/curve.png").read_bytes().startswith(b"\x89PNG")


def test_restore_goes_on_with_the_saved_config_and_one_history(without_extras):
    train("--run MockParameter --out out --stop-timesteps 20")
    with open("out/progress.csv", "a") as file:
        file.write("3,30,3,0.0")  # as a kill leaves it
    config = '{"evaluation_interval": 2, "evaluation_num_episodes": 1}'
    result = train("--restore out --out out --stop-timesteps 50 --config", config)
    assert result.output.splitlines()[-1].endswith("checkpoint_000005")
    assert column("training_iteration") == list("12345")
    assert list(map(bool, column("evaluation/episode_reward_mean"))) == [0, 0, 0, 1, 0]
    assert "already holds a run" in train("--run MockParameter --out out").output
    assert "trained by MockParameter" in train("--run ES --restore out --out new").output


def test_failure_saves_the_work_before_it(without_extras):
    result = train("--run MockFailing --out out --config", '{"fail_at": 3}')
    assert "as asked" in result.output.splitlines()[-1]
    assert describe_checkpoint("out")["training_iteration"] == 2


def test_second_ctrl_c_ends_the_iteration_and_a_third_spares_the_save(without_extras):
    class Impatient(ParameterTrainer):
        def training_step(self):
            for _ in range(2 * self.iteration):
                signal.raise_signal(signal.SIGINT)
            return super().training_step()

        def get_state(self):
            signal.raise_signal(signal.SIGINT)
            return {}

    register_trainer("impatient", Impatient)
    result = train("--run impatient --out out --stop-timesteps 50")
    assert result.exit_code == 130
    assert describe_checkpoint(result.output.splitlines()[-1])["training_iteration"] == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--run ES --env CartPole-v1 --config a.yaml", "a.yaml: Unknown config key 'gama'"),
        ("--run ES --env CartPole-v1 --config b.json", "b.json: No such file"),
        ("--run ES --env CartPole-v1 --config {lr:1}", "The inline config: line 1, column 2"),
        ("--run ES --env Nope-v1", "Cannot make the env 'Nope-v1'"),
        ("--run A4C --env CartPole-v1", "The known ones are PPO, DQN, "),
        ("--restore nowhere", "nowhere does not exist"),
    ],
)
def test_mistake_gets_one_line_and_leaves_nothing(line, message):
    Path("a.yaml").write_text("gama: 1")
    result = train(f"{line} --out out")
    assert result.exit_code == 1 and message in result.output and result.output.count("\n") == 1
    assert not os.path.exists("out")


def test_headings_are_never_formulas(without_extras):
    os.mkdir("out")
    Reports(Path("out"), 0, 0).add({"training_iteration": 1, "=A1": 2, "x": {'b,"c"\n': 3}})
    assert (column("'=A1"), column('x/b,"c"\n')) == (["2"], ["3"])


BASE_INSTALL = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.modules.update(dict.fromkeys(["torch", "yaml", "matplotlib", "tensorboardX"]))
from mpsampler.cli import main
main()
"""


def test_es_on_the_base_install_saves_on_ctrl_c(without_extras):
    command = [sys.executable, "-c", BASE_INSTALL, "train", "--env", "CartPole-v1", "--out", "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    assert 'pip install ".[train]"' in subprocess.run([*command, "--run", "PPO"], **pipes).stdout
    with subprocess.Popen([*command, "--run", "ES"], **pipes) as process:
        try:
            assert "iteration" in process.stdout.readline() + process.stdout.readline()
            assert "Another run" in train("--run MockParameter --out out --stop-reward 0").output
            process.send_signal(signal.SIGINT)
            lines = process.stdout.read().splitlines()
            assert process.wait() == 130
        finally:
            process.kill()
    assert describe_checkpoint(lines[-1])["training_iteration"] == len(column("timesteps_total"))


def test_a_run_goes_back_from_a_damaged_checkpoint(without_extras):
    train("--run MockParameter --out out --stop-timesteps 40 --checkpoint-freq 1")
    os.truncate("out/checkpoint_000004/arrays.npz", 9)
    assert "The one before it is out/checkpoint_000003" in train("--restore out").output
    assert "another preset" in train("--restore out/checkpoint_000001 --preset classic").output
    config = '{"reward_per_iteration": 1}'
    os.chmod("out/progress.csv", 0o600)
    path = train("--restore out/checkpoint_000001 --stop-timesteps 20 --config", config).output
    assert os.path.samefile(path.splitlines()[-1], describe_checkpoint("out")["path"])
    train("--restore out --stop-timesteps 30")
    assert column("episode_reward_mean") == ["10.0", "2.0", "3.0"]
    assert len(Path("out/progress_replaced_1.csv").read_text().splitlines()) == 5
    assert {path.stat().st_mode & 0o777 for path in Path("out").glob("*.csv")} == {0o600}
    assert describe_checkpoint("out/checkpoint_000003")["episode_reward_mean"] == 30


FULL_DISK = """
import resource, signal
import matplotlib.figure, tensorboardX
from mpsampler.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
main()
"""


@pytest.mark.slow
def test_a_write_that_fails_ends_the_run_with_a_checkpoint():
    command = [sys.executable, "-c", FULL_DISK, "train", "--run", "MockParameter", "--out", "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "File too large" in result.stderr.splitlines()[-1]
    assert describe_checkpoint("out")["training_iteration"] == len(column("timesteps_total"))


def test_a_last_save_that_the_disk_refuses_goes_elsewhere(without_extras, monkeypatch):
    def save(self, directory):
        if Path(directory) == Path("out"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return Trainer.save(self, directory)

    monkeypatch.setattr(ParameterTrainer, "save", save)
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    result = train("--run MockParameter --out out --stop-timesteps 20")
    assert result.exit_code == 1 and "No space left on device" in result.output
    assert describe_checkpoint(result.output.split()[-1])["training_iteration"] == 2


def test_an_evaluation_interval_of_zero_leaves_the_stop_to_the_training_reward():
    Path("a.yaml").write_text("reward_per_iteration: 2\nevaluation_interval: 0\n")
    train("--run MockParameter --out out --config a.yaml --stop-reward 3 --stop-timesteps 100")
    assert column("episode_reward_mean") == ["2.0", "4.0"]


@pytest.mark.parametrize(("cost", "saved"), [(0, [1, 4, 7, 10]), (0.5, [1, 8])])
def test_recent_checkpoints_are_kept_at_a_bounded_cost(without_extras, monkeypatch, cost, saved):
    clock, saves, found = [0.0], [], []

    class Slow(ParameterTrainer):
        def training_step(self):
            clock[0] += 4
            found.append(sorted(int(path.name[-6:]) for path in Path("out").glob("checkpoint_*")))
            return super().training_step()

        def get_state(self):
            clock[0] += cost
            saves.append(self.iteration)
            return {}

    monkeypatch.setattr("mpsampler.train.runs.recent.monotonic", lambda: clock[0])
    register_trainer("slow", Slow)
    assert train("--run slow --out out --stop-timesteps 120").exit_code == 0
    assert saves == [*saved, 12]
    assert found == [[n for n in saved if n <= done][-2:] for done in range(12)]
    assert sorted(os.listdir("out")) == ["checkpoint_000012", "progress.csv"]


def test_a_config_file_can_name_the_algorithm_and_the_stop(without_extras):
    Path("a.yaml").write_text("run: MockParameter\nstop: {timesteps_total: 3e1}\n")
    assert (
        describe_checkpoint(train("--config a.yaml --out a").output.split()[-1])["timesteps_total"]
        == 30
    )
    train("--config a.yaml --restore a --stop-timesteps 50")
    assert describe_checkpoint("a")["timesteps_total"] == 50
    Path("a.yaml").write_text("run: MockParameter\nstop: {timesteps: 30}\n")
    assert "a.yaml: Unknown config key 'stop.timesteps'" in train("--config a.yaml --out b").output


ROOT = Path(__file__).parents[2]


@pytest.mark.filterwarnings("ignore:.*is out of date")
@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_each_published_config_builds_its_trainer(path, without_extras, monkeypatch):
    def first_and_last(trainer):
        trainer._counters["timesteps_total"] = 10**9
        return dict(trainer._counters)

    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(Trainer, "train", first_and_last)
    for line in path.read_text().splitlines():
        if recording := line.partition("mpsampler rollout")[2].replace(" 50 ", " 1 "):
            CliRunner().invoke(main, ["rollout", *recording.split(), "--backend", "local"])
    result = train("--out out --config", str(path))
    assert result.exit_code == 0, result.output
    assert describe_checkpoint("out")["algorithm"] == path.stem.partition("-")[0].upper()
