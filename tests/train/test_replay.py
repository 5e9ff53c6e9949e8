"""What replay keeps, how much room that takes, and how it draws."""

import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import mpsampler as mps
from mpsampler.data.nest import take
from mpsampler.train.replay import PrioritizedReplay, Replay
from tests.train.doubles import Counter, Spaces


def counter_replay(make_local, n_step, fragment, capacity, **layout):
    replay = Replay(capacity, n_step, 0.5)
    sampler = make_local(
        lambda rows: rows[:, 1].astype(int) % 2, Counter, worker_class=mps.FragmentWorker, **layout
    )
    return replay, lambda **kw: replay.add(sampler.obtain_samples(0, fragment, None, **kw))


def check_transitions(steps, n_step):
    for i, (episode, t, length) in enumerate(steps.observations.astype(int).tolist()):
        span = min(n_step, length - t)
        assert steps.actions[i] == t % 2
        assert steps.rewards[i] == sum(0.5**k * (t + k + 1) for k in range(span))
        assert steps.next_observations[i].tolist() == [episode, t + span, length]
        terminated = t + span == length and episode % 2 == 0
        assert steps.discounts[i] == (0 if terminated else 0.5**span)


@pytest.mark.parametrize("fragment", [1, 2, 23])
@pytest.mark.parametrize("n_step", [1, 3, 8])
def test_n_step_is_right_across_fragment_and_episode_ends(make_local, n_step, fragment):
    replay, collect = counter_replay(make_local, n_step, 4 * fragment, 999, n_envs=2)
    for _ in range(46 // fragment):  # ten whole episodes from each of four envs
        collect()
    check_transitions(replay[:], n_step)
    counts = np.unique(replay[:].observations, axis=0, return_counts=True)[1]
    assert counts.tolist() == [4] * 46


def test_replay_keeps_the_latest_and_never_joins_two_episodes(make_local):
    replay, collect = counter_replay(make_local, 3, 23, 5, n_workers=1)
    collect()
    assert sorted(replay[:].observations[:, 1]) == [4, 5, 6, 7, 8]
    replay, collect = counter_replay(make_local, 3, 8, 99, n_workers=1)
    collect()
    collect(env_update=Counter)
    check_transitions(replay[:], 3)


def fragments(make_local, env):
    def act(observations):
        return np.zeros(1, int)

    sampler = make_local(act, env, n_workers=1, worker_class=mps.FragmentWorker, seed=0)
    return lambda steps: sampler.obtain_samples(0, steps, None)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (9, 10, 4), np.uint8),
        spaces.Box(-1, 1, (2, 5, 6, 3)),
        spaces.Discrete(5),
        spaces.Dict(a=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, (2, 40), float)])),
    ],
)
def test_observations_come_back_as_they_were_also_from_a_checkpoint(make_local, space):
    batch = fragments(make_local, lambda: Spaces({"observations": space}))(12)
    replay, copy, smaller = Replay(12, 1, 1.0), Replay(12, 1, 1.0), Replay(4, 1, 1.0)
    replay.add(batch)
    copy.set_state(replay.get_state())
    smaller.set_state(replay.get_state())
    for own, rows in (replay, slice(None)), (copy, slice(None)), (smaller, slice(8, None)):
        np.testing.assert_equal(own[:].observations, take(batch.observations, rows))
        np.testing.assert_equal(own[:].next_observations, take(batch.next_observations, rows))


class Noise(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(256, size=(84, 84), dtype=np.uint8), 0.0, False, False, {}


@pytest.mark.parametrize("frames_last", [False, True])
def test_a_stacked_atari_step_takes_under_8_kb(make_local, frames_last):
    def stacked():
        env = gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.TimeLimit(Noise(), 90), 4)
        if not frames_last:
            return env
        space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
        return gymnasium.wrappers.TransformObservation(env, lambda x: np.moveaxis(x, 0, 2), space)

    collect, replay = fragments(make_local, stacked), PrioritizedReplay(200, 3, 0.99, 0.6, 1e-6)
    batches = [collect(5) for _ in range(120)]
    tracemalloc.start()
    try:
        for batch in batches:
            replay.add(batch)
        size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(replay) == 200 and 84 * 84 < size / 200 < 8000
    assert replay.get_state()["frames"]["data"].nbytes / 200 < 8000


def test_draws_and_weights_follow_the_priorities(make_local):
    collect, replay = fragments(make_local, Counter), PrioritizedReplay(200, 1, 1.0, 0.5, 1e-9)
    errors = np.arange(1.0, 131) * (-1) ** np.arange(130)
    replay.update_priorities(replay.add(collect(130)), errors)
    replay.add(collect(2))
    priorities = np.sqrt([*abs(errors), 130, 130])  # new transitions get the highest so far
    chances = priorities / priorities.sum()
    counts = np.bincount(replay.sample(100_000, np.random.default_rng(0)))
    assert (abs(counts - 1e5 * chances) < 4 * np.sqrt(1e5 * chances)).all()
    weights = (132 * chances) ** -0.4
    np.testing.assert_allclose(
        replay.importance_weights(np.arange(132), 0.4), weights / weights.max(), rtol=1e-5
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_stacks_of_images_with_channels_share_their_frames(make_local, channels):
    def stacked():
        env = Spaces({"observations": spaces.Box(0, 255, (16, 16, channels), np.uint8)})
        return gymnasium.wrappers.FrameStackObservation(env, 4)

    batch = make_local(lambda rows: np.zeros(len(rows), int), stacked).obtain_episodes(2, seed=0)
    replay = Replay(99, 1, 0.5)
    replay.add(batch)
    assert replay.get_state()["frames"]["data"].size == 2 * 6 * 16 * 16 * channels
    np.testing.assert_array_equal(replay[:].observations, batch.observations)
