"""Agents given as paths, and lists in which each agent has its own env and units."""

import csv
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from mpsampler.rollout import iter_episodes
from tests.rollout.compare import test_comparisons
from tests.rollout.compare.doubles import entry
from tests.rollout.compare.test_comparisons import episodes_of
from tests.rollout.doubles import HERE, Walk, cli

ES = '{"population_size": 2, "num_workers": 0, "horizon": 9, "env_config": {"g": 3.0}}'


def compare(agents, **options):
    return test_comparisons.compare(agents, **{"backend": "local", **options})


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


def timed(env):
    return gymnasium.wrappers.TimeAwareObservation(env)


def train(out, seed):
    options = "--env", "Pendulum-v1", "--config", ES, "--stop-timesteps", 40
    assert cli("train", "--run", "ES", *options, "--seed", seed, "--out", out).exit_code == 0


def test_paths_are_grouped_paired_and_shown_with_their_curves():
    for seed in 0, 1:
        train(f"runs/es-{seed}", seed)
    options = "--episodes", 3, "--backend", "local", "--no-video", "--max-episode-length", 9
    result = cli("compare", "runs/es-0/", "runs/es-1", "random", *options)
    assert result.exit_code == 0
    tables = {}
    for name in "summary", "groups", "differences":
        with open(f"comparison/{name}.csv", encoding="utf-8-sig", newline="") as file:
            tables[name] = list(csv.DictReader(file))
    means = {row["name"]: float(row["mean_return"]) for row in tables["summary"]}
    (group,) = tables["groups"]
    assert group["group"] == "runs/es"
    assert float(group["iqm"]) == pytest.approx((means["runs/es-0"] + means["runs/es-1"]) / 2)
    assert len(tables["differences"]) == 3
    for row in tables["differences"]:
        assert float(row["difference"]) == pytest.approx(means[row["a"]] - means[row["b"]])
    assert result.stdout.count("better than") == 3
    page = Path("comparison/report.html").read_text()
    curves = page[page.index("Learning curves") : page.index("behave alike")]
    assert curves.count("<polyline") == 2
    folder = Path("comparison", tables["summary"][2]["folder"])
    assert '"g": 3.0' in (folder / "recipe.json").read_text()  # random took the checkpoint's env


def test_each_agent_has_its_own_env_config_and_wrappers():
    train("run", 0)
    walk = {"path": "random", "env_name": f"{HERE}:Walk"}
    twice = f"{__name__}:doubled"
    agents = [
        {"name": "plain", **walk},
        {"name": "long", **walk, "env_config": {"shortest": 11, "longest": 11}},
        {"name": "rich", **walk, "wrapper": [twice, twice]},
        {"name": "es", "path": "run"},
        {"name": "es rich", "path": "run", "wrapper": twice},
        {"name": "es named", "path": "run", "wrapper": twice, "env_name": "Pendulum-v1"},
        {"name": "es heavy", "path": "run", "env_config": {"g": 30.0}},
        {"name": "misfit", "path": "run", "wrapper": f"{__name__}:timed"},
    ]
    rows = compare(agents)
    means = {name: row["mean_return"] for name, row in rows.items()}
    assert rows["long"]["mean_length"] == 11
    assert means["rich"] == 4 * means["plain"]
    assert means["es rich"] == means["es named"] == 2 * means["es"] != 2 * means["es heavy"]
    assert "the wrapper changes the observation_space" in rows["misfit"]["error"]
    agents[1]["env_config"]["longest"], agents[2]["wrapper"] = 12, twice
    assert [row["reused"] for row in compare(agents[:3]).values()] == [True, False, False]


def test_runs_of_one_name_are_numbered():
    rows = compare(
        [entry("up", "a") | {"path": [entry("up")["path"], "random"]}, entry("down", "a")]
    )
    assert {name: row["group"] for name, row in rows.items()} == {f"a #{n}": "a" for n in (1, 2, 3)}


def test_units_are_ablated():
    net = entry("net") | {"path": "tests.rollout.compare.networks:Noisy"}
    masks = {
        "flags": {"hidden": [1, 0, 1, 0]},
        "listed": {"hidden": {"ablate": [1, 3]}},
        "no layer": {"hiden": [1]},
        "no unit": {"hidden": {"ablate": [4]}},
    }
    agents = [net | {"name": name, "unit_mask": mask} for name, mask in masks.items()]
    rows = compare([*agents, entry("up") | {"unit_mask": masks["flags"]}], activations=True)
    for name in "flags", "listed":
        hidden = episodes_of(rows[name]).agent_infos["activations/hidden"]
        assert hidden.any(axis=0).tolist() == [True, False, True, False]
    assert "no layer 'hiden'. It has hidden, head" in rows["no layer"]["error"]
    assert "has 4 units" in rows["no unit"]["error"]
    assert "needs torch layers" in rows["up"]["error"]


@pytest.mark.slow
def test_sb3_zip_gets_its_vec_normalize():
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([Walk]))
    env.obs_rms.mean[:] = 2, 5, 0
    env.save("scaling.pkl")
    model = PPO("MlpPolicy", env, seed=0, device="cpu")
    model.save("model")
    agent = {"name": "a", "path": "model.zip", "vec_normalize": "scaling.pkl"}
    batch = episodes_of(compare([agent], env=f"{HERE}:Walk")["a"])
    seen = batch.observations
    assert (batch.actions == model.predict(env.normalize_obs(seen), deterministic=True)[0]).all()
    assert (batch.actions != model.predict(seen, deterministic=True)[0]).any()


def test_random_keeps_to_the_infos_mask():
    row = compare(["random"], env="Taxi-v4", episodes=1, max_episode_length=30)["random"]
    (episode,) = iter_episodes(Path("out", row["folder"], "episodes"))
    taxi = gymnasium.make("Taxi-v4").unwrapped
    assert all(map(lambda s, a: taxi.action_mask(s)[a], episode.observations, episode.actions))


def test_ray_gives_the_same_results(ray_cluster):
    Path("beside.py").write_text("def act(seen):\n    return seen[:, 2:]\n")
    agents = [entry("random"), entry("up", "own") | {"path": "beside:act"}]
    ours, rays = compare(agents), compare(agents, out="ray", backend="ray", workers=2)
    assert rays == ours
    np.testing.assert_array_equal(
        episodes_of(rays["random"], "ray").actions, episodes_of(ours["random"]).actions
    )
