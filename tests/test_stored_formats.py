"""What users stored with a release still opens. The samples are never regenerated.

A new format version gets new samples, from ``python -m tests.test_stored_formats NUMBER NAME...``.
"""

import pickle
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

import mpsampler as mps
from mpsampler import moved
from tests.doubles import CodedEnv, CodedPolicy, check_coded
from tests.games import ComeAndGo, Legal

SAMPLES = Path(__file__).with_name("samples")


def kind_of(agent):
    return agent[0]


def write_samples(version, names):
    samples, options = {}, {"n_workers": 2, "seed": 5, "n_envs": 2}
    fragments = {**options, "worker_class": mps.FragmentWorker}
    with mps.MultiprocessingSampler(
        CodedPolicy(), CodedEnv, inference="parent", reset_options={"level": 2}, **fragments
    ) as sampler:
        samples["batch"] = sampler.obtain_samples(
            0, 24, {"value": 7}, mps.SetTaskUpdate(CodedEnv, 3)
        )
        sampler.obtain_samples(0, 4, None, mps.SetAttrUpdate(longest=1))
        sampler.call("set_task", 4)
        samples["sampler"] = sampler
    agents = mps.PolicyMap({"ant": Legal(3), "bee": Legal(5)}, kind_of)
    with mps.LocalSampler(agents, ComeAndGo, **options) as sampler:
        samples["multi_agent_batch"] = sampler.obtain_episodes(2, seed=0)
    with mps.LocalSampler(agents, ComeAndGo, **options) as sampler:
        sampler.obtain_samples(0, 4, {"ant": {"value": 1}, "bee": {"value": 2}})
        if version >= 4:
            sampler.obtain_samples(0, 4, {"bee": Legal(5, 2), "wasp": Legal(5)})
            sampler.remove_policy("wasp")
        samples["league_sampler"] = sampler
    with mps.LocalSampler(CodedPolicy(), CodedEnv, **options) as sampler:
        samples["skipping_batch"] = batch = sampler.obtain_episodes(2)
        batch.failures = {1: mps.WorkerError("worker 0 gave up", 0, "A traceback")}
    policy = mps.MLPPolicy(*_spaces("CartPole-v1"), hidden_sizes=[4])
    with mps.LocalSampler(
        policy, "CartPole-v1", observation_filter=mps.MeanStdFilter(), **fragments
    ) as sampler:
        sampler.obtain_samples(0, 40, policy.get_param_values())
        samples["filtering_sampler"] = sampler
    for name in names or samples:
        (SAMPLES / f"{name}_v{version}.pkl").write_bytes(pickle.dumps(samples[name], 5))


def _spaces(env_id):
    with mps.LocalSampler(None, env_id, n_workers=1) as sampler:
        return sampler.env_spec.observation_space, sampler.env_spec.action_space


def load(name, version=1):
    return pickle.loads((SAMPLES / f"{name}_v{version}.pkl").read_bytes())


@pytest.mark.parametrize("version", [1, 2])
def test_batch(version):
    batch = load("batch", version)
    assert batch.final_states == {}
    check_coded(batch)
    assert len(batch.rewards) == 24 and set(batch.policy_versions) == {1}
    assert len(mps.EpisodeBatch.concatenate(batch, batch).to_list()) == 2 * len(batch.lengths)


def test_batch_with_failures_v3():
    batch = load("skipping_batch", 3)
    assert batch.episode_indices.tolist() == [0, 2] and len(batch.lengths) == 2
    assert "gave up" in str(batch.failures[1]) and load("batch", 2).failures == {}


@pytest.mark.parametrize("version", [1, 2])
def test_multi_agent_batch(version):
    batch = load("multi_agent_batch", version)
    assert batch.failures == {} and batch.results()[1]["bee", 0][0] == "bee"
    assert set(batch) == {"ant", "bee"} and len(batch.lengths) == 2
    assert batch["ant"].agent_ids[0] == ("ant", 0)
    assert max(own.env_infos["t"].max() for own in batch.values()) == batch.lengths.max()


def test_sampler_v1():
    with load("sampler") as sampler:
        assert (sampler.total_env_steps, sampler.agent_version, sampler.seed) == (24, 1, 5)
        batch = sampler.obtain_samples(0, 8)
    check_coded(batch)
    assert set(batch.agent_infos["value"]) == {7} and set(batch.episode_infos["task"]) == {3}


def test_sampler_v2():
    with load("sampler", 2) as sampler:
        assert (sampler.total_env_steps, sampler.agent_version, sampler.seed) == (28, 1, 5)
        assert sampler.reset_options == {"level": 2}
        batch = sampler.obtain_samples(0, 8)
    check_coded(batch)
    assert set(batch.agent_infos["value"]) == {7} and set(batch.episode_infos["task"]) == {3}
    assert batch.lengths.tolist() == [1] * 8


def test_sampler_v3():
    with load("sampler", 3) as sampler:
        assert (sampler.total_env_steps, sampler.agent_version, sampler.seed) == (28, 1, 5)
        batch = sampler.obtain_samples(0, 8)
    check_coded(batch)
    assert set(batch.agent_infos["value"]) == {7} and set(batch.episode_infos["task"]) == {4}


@pytest.mark.parametrize("version", [3, 4])
def test_sampler_with_several_policies(version):
    def values(batch):
        return {key: set(own.agent_infos["value"]) for key, own in batch.items()}

    with load("league_sampler", version) as sampler:
        assert values(sampler.obtain_episodes(2)) == {"ant": {1}, "bee": {2}}
        assert values(sampler.obtain_episodes(2, {"bee": Legal(5, 7)})) == {"ant": {1}, "bee": {7}}
        with pytest.raises(ValueError, match="no policy 'wasp'"):
            sampler.remove_policy("wasp")


def test_sampler_with_an_env_id_and_a_filter_v1():
    with load("filtering_sampler") as sampler:
        assert sampler.observation_filter.count == 40
        assert np.abs(sampler.observation_filter.mean).max() < 1
        sampler.obtain_samples(0, 8)
        assert sampler.observation_filter.count == sampler.total_env_steps == 48


def test_stats_v1():
    stats = load("stats")
    assert (stats.steps, stats.messages, stats.wall) == (12, 4, 0.5)


@pytest.mark.parametrize("old", moved.MOVED)
def test_every_moved_name_is_found(old):
    new = moved.MOVED[old]
    if isinstance(new, str):
        new = {name: f"{new}:{name}" for name in dir(import_module(new)) if name[0] != "_"}
    assert new
    for name, place in new.items():
        assert pickle.loads(f"c{old}\n{name}\n.".encode()) is resolve_name(place)


@pytest.mark.parametrize("cls", [mps.EpisodeBatch, mps.LocalSampler])
def test_newer_format_is_refused(cls):
    with pytest.raises(ValueError, match=r"format version 99\. Upgrade"):
        cls.__new__(cls).__setstate__({"format_version": 99})


if __name__ == "__main__":
    write_samples(int(sys.argv[1]), sys.argv[2:])
