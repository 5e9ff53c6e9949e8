import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import mpsampler as mps
from mpsampler.rollout import load_episodes
from mpsampler.rollout.agents.loading import open_agent
from mpsampler.rollout.compare import compare_agents
from mpsampler.train import ESTrainer
from tests.rollout.compare.doubles import STEPS, Puppet, entry

SAMPLE = Path(__file__).parent / "format_1"
QUICK = {"episodes": 3, "length": STEPS, "workers": 1, "video": False}


def compare(agents, out="out", **options):
    return {row["name"]: row for row in compare_agents(agents, out, **QUICK | options)}


def episodes_of(row, out="out"):
    return load_episodes(Path(out, row["folder"], "episodes"))


def test_agents_meet_the_same_episodes_and_show_their_own_frequencies():
    agents = [entry("fast"), entry("slow"), entry("fast_and_wide"), entry("random")]
    rows = compare(agents, episodes=5, seed=3, normalize="none")
    with mps.LocalSampler(lambda seen: seen[:, :1] * 0, Puppet, n_workers=1) as sampler:
        returns = sampler.obtain_episodes(5, seed=3).returns()
    margin = 2.7764 * returns.std(ddof=1) / 5**0.5  # Student's t for 4 degrees, from a table
    for row in rows.values():
        assert row["mean_return"] == pytest.approx(returns.mean())
        assert row["ci_high"] - row["ci_low"] == pytest.approx(2 * margin, rel=1e-3)
    periods = [row["period"] for row in rows.values()]
    assert periods == [*(pytest.approx(period, rel=0.03) for period in (4, 16, 4)), None]
    assert rows["fast_and_wide"]["nearest"] == "fast"
    with np.load("out/fingerprints.npz") as saved:
        assert saved["names"].tolist() == list(rows)
        assert saved["dimensions_2"][0] == "action[0]"
        np.testing.assert_allclose(saved["returns_1"], returns)
        expected = np.where(saved["frequencies"] == 1 / 4, 3, 0)
        np.testing.assert_allclose(saved["magnitudes_2"][0], expected, atol=1e-9)

    compare(agents, "wider", episodes=5, seed=3, normalize="none", workers=2)
    for name in "summary.csv", "report.html":
        assert Path("wider", name).read_bytes() == Path("out", name).read_bytes()


def test_agents_of_one_episode_run_side_by_side_on_one_pool():
    rows = compare([entry("meeting", f"agent {n}") for n in range(5)], episodes=1, workers=2)
    assert [row["error"] for row in rows.values()] == [None] * 5
    assert len(list(Path().glob("met-*"))) == 2
    assert rows["agent 0"]["ci_low"] is None


def test_broken_agents_are_named_and_the_others_are_kept():
    Path("torn.zip").write_bytes(b"PK\3\4 and no more")
    causes = {
        "no env": "'Nowhere-v0'",
        "absent": "no such file",
        "torn": "damaged",
        "raising": "lost my marbles",
        "dying": "exited with code 7",
        "diverged": "action[0] is nan at step 0",
    }
    agents = [
        entry("up") | {"name": "no env", "env_name": "Nowhere-v0"},
        entry("up") | {"name": "absent", "path": "absent.zip"},
        entry("up") | {"name": "torn", "path": "torn.zip"},
        *map(entry, ["fast", "raising", "dying", "diverged", "slow"]),
    ]
    rows = compare(agents, episodes=1)
    for name, cause in causes.items():
        assert cause in rows[name]["error"]
        assert rows[name]["mean_return"] is None
    assert rows["fast"]["mean_return"] == rows["slow"]["mean_return"] > 0
    assert len(list(Path("out/agents").iterdir())) == 2


def test_episodes_are_reused_until_something_that_shapes_them_changes(monkeypatch):
    monkeypatch.setitem(QUICK, "backend", "local")
    agents = [entry("fast")]
    first = compare(agents)["fast"]
    assert compare(agents)["fast"] == first | {"reused": True}
    assert compare(agents, length=32, normalize="range", workers=2)["fast"]["reused"]
    Path("out", first["folder"], "episodes/episode-000000.npz").write_bytes(b"torn")
    assert compare(agents)["fast"] == first
    assert compare([entry("raising", "fast")])["fast"]["error"]
    assert compare(agents)["fast"]["reused"]
    assert compare(agents, force_rewrite=True)["fast"] == first
    assert compare(agents, seed=1)["fast"]["mean_return"] != first["mean_return"]
    assert compare(agents, seed=1, max_episode_length=9)["fast"]["mean_length"] == 9


@pytest.mark.slow
def test_module_beside_the_list_runs_again_when_its_weights_change():
    Path("lab").mkdir()
    Path("lab/weighted.py").write_text(
        "import numpy as np\nW = np.load(__file__[:-2] + 'npy')\n"
        "def act(seen):\n    return seen[:, :1] * 0 + W\n"
    )
    Path("lab/list.json").write_text(json.dumps([entry("a") | {"path": "weighted:act"}]))
    for weight, reused in (1.0, False), (1.0, True), (2.0, False):
        np.save("lab/weighted.npy", weight)
        row = compare("lab/list.json")["a"]
        del sys.modules["weighted"]
        assert row["reused"] == reused
        assert (episodes_of(row).actions == weight).all()


@pytest.mark.slow
def test_checkpoint_acts_with_its_own_filter_and_horizon_until_it_is_replaced():
    config = {"seed": 0, "num_workers": 0, "horizon": 12, "observation_filter": "MeanStdFilter"}
    agents = [{"name": "es", "path": "run", "run_name": "ES"}, entry("fast")]
    with ESTrainer(config | {"population_size": 4}, "Pendulum-v1") as trainer:
        trainer.train()
        trainer.save("run")
        rows = compare([*agents, {"name": "lost", "path": "run", "env_name": "CartPole-v1"}])
        assert [row["mean_length"] for row in rows.values()] == [12, STEPS, None]
        assert "does not fit" in rows["lost"]["error"]
        batch = episodes_of(rows["es"])
        np.testing.assert_allclose(np.hypot(*batch.observations.T[:2]), 1, rtol=1e-5)
        expected = [trainer.compute_action(seen) for seen in batch.observations]
        np.testing.assert_allclose(batch.actions, expected, atol=1e-6)
        trainer.train()
        trainer.save("run")
    assert [row["reused"] for row in compare(agents).values()] == [False, True]


def test_multi_agent_episode_is_summed_and_cut_at_the_limit():
    agents = [entry("slow", env="Duet"), entry("random", env="Duet")]
    rows = compare(agents, max_episode_length=STEPS, episodes=2)
    assert [row["mean_return"] for row in rows.values()] == [3 * STEPS] * 2
    assert rows["slow"]["period"] == pytest.approx(16, rel=0.03)
    with np.load("out/fingerprints.npz") as saved:
        assert {"left: action[0]", "right: action[0]"} < set(saved["dimensions_1"])


@pytest.mark.slow
def test_activations_are_the_layers_outputs_and_change_no_episode():
    import torch

    agents = [
        entry("network", "net") | {"path": "tests.rollout.compare.networks:Noisy"},
        entry("up"),
    ]
    network = open_agent(agents[0]["path"], env=Puppet).policy
    with mps.LocalSampler(network, Puppet, n_workers=1) as sampler:
        plain = sampler.obtain_episodes(QUICK["episodes"], seed=0)
    rows = compare(agents, activations=True)
    batch = episodes_of(rows["net"])
    np.testing.assert_array_equal(batch.actions, plain.actions)
    assert set(batch.agent_infos) == {"activations/hidden", "activations/head"}
    expected = network.hidden(torch.tensor(batch.observations).float()).detach()
    np.testing.assert_allclose(batch.agent_infos["activations/hidden"], expected, atol=1e-5)
    assert rows["up"]["note"].startswith("No activations")
    assert compare(agents, activations=True)["net"]["reused"]


def test_first_format_is_still_read_but_does_not_say_which_code_made_it():
    shutil.copytree(SAMPLE, "out")
    assert load_episodes(next(SAMPLE.glob("agents/*/episodes"))).lengths.tolist() == [3]
    with np.load("out/fingerprints.npz") as saved:
        old = dict(saved)
    with open("out/summary.csv", encoding="utf-8-sig", newline="") as file:
        (old_row,) = csv.DictReader(file)
    agents = [{"name": "random", "path": "random", "env_name": "CartPole-v1"}]
    row = compare(agents, episodes=1, length=8, max_episode_length=3, video=True)["random"]
    assert (row["reused"], row["note"], row["mean_return"]) == (False, None, 3)
    assert list(row)[: len(old_row)] == list(old_row)
    with np.load("out/fingerprints.npz") as saved:
        assert old["format_version"] == 1
        assert old.keys() <= saved.keys()
        np.testing.assert_allclose(saved["magnitudes_0"], old["magnitudes_0"], atol=1e-12)
