"""MuJoCo, Atari and EnvPool inside workers."""

import functools

import ale_py
import envpool
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

import mpsampler as mps
from tests.contract.test_promises import check_against_gymnasium
from tests.doubles import (
    CodedEnv,
    zero_policy,
)
from tests.envs.test_vector import check_cartpoles_physics

gym.register_envs(ale_py)


@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "ale_py:ALE/Pong-v5"])
@pytest.mark.parametrize("worker_class", [mps.VecWorker, mps.FragmentWorker])
def test_batches_agree_with_a_plain_gymnasium_loop(make_processes, env_id, worker_class):
    space = gym.make(env_id).action_space

    def make(*args):
        return make_processes(*args, n_envs=2, n_workers=1, worker_class=worker_class)

    def policy(observations):
        return [space.sample() for _ in observations]

    check_against_gymnasium(make, env_id, policy, 50, max_episode_steps=30)


def envpool_cartpole(seed):
    return envpool.make("CartPole-v1", "gymnasium", num_envs=4, num_threads=1, seed=seed)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("worker_class", [mps.VecWorker, mps.FragmentWorker])
def test_envpools_steps_obey_cartpoles_physics(make_local, worker_class):
    check_cartpoles_physics(make_local, envpool_cartpole, worker_class)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_without_a_seed_is_refused(make_local):
    with pytest.raises(mps.WorkerError, match="Give the factory a seed parameter"):
        make_local(zero_policy, lambda: envpool_cartpole(0))


def test_ales_modes_give_the_same_last_observations(make_local):
    def run(mode):
        def factory():
            return gym.make_vec(
                "ALE/Pong-v5", 2, autoreset_mode=mode, max_num_frames_per_episode=120, num_threads=1
            )

        return make_local(zero_policy, factory, n_workers=1).obtain_exact_episodes(2)

    next_step, same_step = run("NextStep"), run("SameStep")
    assert next_step.truncations.sum() == 2
    assert (next_step.observations == same_step.observations).all()
    assert (next_step.last_observations == same_step.last_observations).all()
    assert (next_step.last_observations[0] != next_step.observations[0]).any()


def breakout(**kwargs):
    return ale_py.AtariVectorEnv("breakout", 2, noop_max=0, num_threads=1, **kwargs)


def fire(observations):
    return np.ones(len(observations), int)


def test_ales_lost_life_has_its_true_last_observation_in_same_step_mode(make_local):
    plain = breakout(life_loss_info=True)
    plain.reset(seed=0)
    steps = [plain.step(fire("ab")) for _ in range(49)]
    expected = [step[0][0] for step in steps if step[2][0]]
    factory = functools.partial(breakout, life_loss_info=True, autoreset_mode="SameStep")
    batch = make_local(fire, factory, n_workers=1).obtain_exact_episodes(4)
    np.testing.assert_array_equal(batch.last_observations[:2], expected)
    assert batch.env_infos["lives"][batch.terminations].tolist() == [4, 3, 4, 3]


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda seed: envpool.make_dm("CartPole-v1", num_envs=2), "make_gymnasium"),
        (
            lambda seed: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2),
            "batch_size",
        ),
        (lambda: breakout(batch_size=1), "AtariVectorEnv has batch_size=1"),
        (lambda: DummyVecEnv([CodedEnv]), "DummyVecEnv is a vector env of Stable-Baselines3"),
    ],
)
def test_unsupported_flavours_are_refused_by_name(make_local, factory, message):
    with pytest.raises(mps.WorkerError, match=message):
        make_local(zero_policy, factory, n_workers=1)


class CountsSteps:
    def reset(self, do_resets):
        self.counts = np.where(do_resets, 0, getattr(self, "counts", 0))

    def get_row_states(self):
        return {"count": self.counts}

    def get_actions(self, observations):
        self.counts = self.counts + 1
        return fire(observations), {"count": self.counts - 1}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("setting", ["life_loss_info", "episodic_life"])
def test_ales_life_loss_loses_no_step(make_local, mode, setting):
    plain, expected = breakout(**{setting: True}), []
    before, old = plain.reset(seed=0)
    for _ in range(150):
        after, _, terminated, _, info = plain.step(fire("ab"))
        if info["episode_frame_number"][0] > old["episode_frame_number"][0]:  # not a reset
            expected.append((before[0].tobytes(), after[0].tobytes(), terminated[0]))
        before, old = after, info

    factory = functools.partial(breakout, autoreset_mode=mode, **{setting: True})
    sampler = make_local(CountsSteps(), factory, n_workers=1, worker_class=mps.FragmentWorker)
    batches = [sampler.obtain_samples(0, 2 * n) for n in (24, 1, 24, 60, 40)]
    steps = []
    for entry in (e for batch in batches for e in batch.split() if e.env_ids[0] == 0):
        start = entry.start_steps[0]
        assert entry.initial_states["count"][0] == start
        assert entry.agent_infos["count"].tolist() == list(range(start, start + entry.lengths[0]))
        frames = (map(np.ndarray.tobytes, a) for a in (entry.observations, entry.next_observations))
        steps += zip(*frames, entry.terminations, strict=True)
    assert steps[:140] == expected[:140] and sum(step[2] for step in steps[:140]) == 5
