"""ReplayBuffer against a plain list of steps."""

import os
import pickle
import signal
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import mpsampler as mps
from mpsampler.data.nest import leaves, take
from tests import games
from tests.train.doubles import Counter, Spaces

SAMPLE = Path(__file__).parents[1] / "samples/replay_v1.pkl"


class Step(NamedTuple):
    """``time`` counts an env's steps, and skips one at a gap. Its action is its place in a list."""

    env: int
    time: int
    observation: dict
    reward: float
    next_observation: dict
    terminated: bool
    truncated: bool
    is_first: bool


class World:
    """Makes batches from three envs, and the list of their steps. It observes a stack of frames."""

    def __init__(self, seed):
        self.rng, self.steps, self.n_episodes = np.random.default_rng(seed), [], 0
        self.times, self.episodes = [0, 0, 0], [None] * 3

    def observe(self, frames):
        frames = np.vstack([frames[1:], self.rng.integers(256, size=(1, 64), dtype=np.uint8)])
        return {"frames": frames, "others": (self.rng.random(2), self.rng.integers(9))}

    def entry(self, env, length, ending):
        if self.episodes[env] is None:
            self.n_episodes += 1
            self.episodes[env] = self.n_episodes, 0, self.observe(np.zeros((3, 64), np.uint8))
        episode, start, observation = self.episodes[env]
        first, seen = len(self.steps), [observation]
        for t in range(length):
            seen.append(self.observe(seen[-1]["frames"]))
            ends = [t == length - 1 and ending == kind for kind in ("terminated", "truncated")]
            step = seen[-2], self.rng.normal(), seen[-1], *ends, start + t == 0
            self.steps.append(Step(env, self.times[env] + t, *step))
        self.times[env] += length + (ending in ("abandoned", "lost"))
        goes_on = ending in ("cut", "lost")
        self.episodes[env] = (episode, start + length + (ending == "lost"), seen[-1])
        if not goes_on:
            self.episodes[env] = None
        own = self.steps[first:]
        return {
            "observations": stacked(seen),
            "actions": np.arange(first, first + length),
            "rewards": [step.reward for step in own],
            "terminations": [step.terminated for step in own],
            "truncations": [step.truncated for step in own],
            **{
                "episode_id": episode,
                "start_step": start,
                "worker_id": env // 2,
                "env_id": env % 2,
            },
        }

    def batch(self, entries):
        spec = mps.EnvSpec(spaces.Space(), spaces.Space())
        return mps.EpisodeBatch.from_list(spec, [self.entry(*entry) for entry in entries])

    def run_from(self, index, length):
        """That step and those that its env took next, up to a gap."""
        env, time = self.steps[index][:2]
        later = [i for i in range(index, len(self.steps)) if self.steps[i].env == env][:length]
        return [i for k, i in enumerate(later) if self.steps[i].time == time + k]


def stacked(observations):
    frames, others = ([own[key] for own in observations] for key in ("frames", "others"))
    return {"frames": np.stack(frames), "others": tuple(map(np.stack, zip(*others, strict=True)))}


def check_transitions(world, found, n_step):
    steps, lasts = world.steps, []
    for row, index in enumerate(found.indices):
        run = world.run_from(index, n_step)
        ends = [k for k, i in enumerate(run) if steps[i].terminated or steps[i].truncated]
        run = [steps[i] for i in run[: min(ends, default=n_step) + 1]]
        assert found.actions[row] == index
        assert abs(found.rewards[row] - sum(0.5**k * s.reward for k, s in enumerate(run))) < 1e-12
        assert found.discounts[row] == (0 if run[-1].terminated else 0.5 ** len(run))
        lasts.append(run[-1].next_observation)
    np.testing.assert_equal(found.observations, stacked([steps[i][2] for i in found.indices]))
    for array in leaves(found.observations):  # a learner may scale them in place
        array[...] = 0
    np.testing.assert_equal(found.next_observations, stacked(lasts))


def check_sequences(world, replay, length):
    held = range(len(world.steps) - len(replay), len(world.steps))
    runs = {tuple(run) for i in held if len(run := world.run_from(i, length)) == length}
    if not runs:
        with pytest.raises(ValueError, match=f"No env has {length} consecutive steps"):
            replay.sample_sequences(1, length)
        return
    assert set(map(tuple, replay.sample_sequences(30 * len(runs), length).actions)) == runs
    found = replay.sample_sequences(1, length)
    assert tuple(found.actions[0]) in runs
    _, _, observations, rewards, following, *flags = zip(
        *(world.steps[i] for i in found.actions[0]), strict=True
    )
    expected = stacked(observations), found.actions[0], rewards, stacked(following), *flags
    np.testing.assert_equal(take(tuple(found), 0), expected)


ENDINGS = st.sampled_from(["cut", "cut", "cut", "terminated", "truncated", "abandoned", "lost"])
BATCHES = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 6), ENDINGS), min_size=1, max_size=5)


@given(
    st.lists(st.tuples(BATCHES, st.none() | st.integers(1, 40)), min_size=1, max_size=6),
    st.integers(1, 40),
    st.integers(1, 8),
    st.sampled_from([0, 0.5]),
)
def test_it_agrees_with_a_list_also_when_restored_at_another_size(calls, capacity, span, alpha):
    world, replay, size = World(0), mps.ReplayBuffer(capacity, 0, alpha=alpha), 0
    for entries, new_capacity in calls:
        batch = world.batch(entries)
        replay.add(batch)
        size = min(size + len(batch.rewards), replay.capacity)
        if new_capacity:
            state, replay = replay.state_dict(), mps.ReplayBuffer(new_capacity, alpha=alpha)
            replay.load_state_dict(state)
            size = min(size, new_capacity)
        everything = replay.transitions(span, 0.5)
        assert len(replay) == size
        assert everything.indices.tolist() == list(range(len(world.steps)))[-size:]
        check_transitions(world, everything, span)
    check_transitions(world, replay.sample(5, span, 0.5), span)
    assert set(replay.sample(30 * size).indices) == set(everything.indices)
    check_sequences(world, replay, span)


def sample_world():
    world, replay = World(1), mps.ReplayBuffer(12, 3, alpha=0.5)
    replay.add(world.batch([(0, 4, "terminated"), (0, 2, "cut"), (1, 3, "cut")]))
    replay.add(world.batch([(0, 2, "truncated"), (1, 2, "cut"), (2, 1, "cut")]))
    replay.update_priorities([5, 6], [4.0, 0.25])
    return world, replay


def test_the_sample_of_format_1_opens_and_goes_on():
    (world, fresh), loaded = sample_world(), pickle.loads(SAMPLE.read_bytes())
    batch = world.batch([(1, 2, "cut")])
    for replay in fresh, loaded:
        replay.add(batch)
    check_transitions(world, loaded.transitions(4, 0.5), 4)
    np.testing.assert_equal(tuple(loaded.sample(20)), tuple(fresh.sample(20)))
    with pytest.raises(ValueError, match=r"format version 99\. Upgrade"):
        mps.ReplayBuffer.__new__(mps.ReplayBuffer).__setstate__({"format_version": 99})


def parity(rows):
    return rows[:, 1].astype(int) % 2


def check_counter(found, n_step):
    """Returns how many transitions stop short, because their episode's next steps are missing."""
    episode, t, length = found.observations.T
    span = found.next_observations[:, 1] - t
    assert (found.next_observations[:, 0] == episode).all()
    assert (found.rewards == span * t + span * (span + 1) / 2).all()
    assert (found.discounts == ~((t + span == length) & (episode % 2 == 0))).all()
    return np.count_nonzero(span != np.minimum(n_step, length - t))


def test_a_rebuilt_worker_leaves_a_gap(make_processes):
    options = {"n_workers": 1, "worker_class": mps.FragmentWorker}
    sampler, replay = make_processes(parity, lambda: Counter([50]), **options), mps.ReplayBuffer(99)
    for call in range(4):
        if call == 2:
            os.kill(sampler.worker_pids[0], signal.SIGKILL)
        replay.add(sampler.obtain_samples(0, 5))
    assert check_counter(replay.transitions(3, 1), 3) == 4
    with pytest.raises(ValueError, match="No env has 11"):
        replay.sample_sequences(1, 11)


def test_a_stream_is_joined_in_the_order_of_its_arrival(make_local):
    sampler = make_local(parity, Counter, n_envs=2, worker_class=mps.FragmentWorker)
    replay = mps.ReplayBuffer(70)
    with sampler.stream(6) as stream:
        for _ in range(30):
            replay.add(next(stream))
    assert check_counter(replay.transitions(3, 1), 3) <= 2 * 4


@pytest.mark.parametrize("named", [False, True])
def test_two_samplers_are_never_confused(make_local, named):
    options = {"n_workers": 1, "worker_class": mps.FragmentWorker}
    samplers = [make_local(parity, lambda n=n: Counter([n]), **options) for n in (50, 60)]
    replay = mps.ReplayBuffer(99)
    for source in 0, 1, 0, 1, 1, 0:
        replay.add(samplers[source].obtain_samples(0, 4), source if named else None)
    found = replay.transitions(3, 1)
    assert (found.observations[:, 2] == found.next_observations[:, 2]).all()
    assert check_counter(found, 3) == (4 if named else 10)


def test_fragments_are_joined_while_a_filter_moves_on(make_local):
    options = {"worker_class": mps.FragmentWorker, "observation_filter": mps.MeanStdFilter()}
    sampler = make_local(parity, lambda: Counter([50]), n_workers=1, **options)
    replay, batches = mps.ReplayBuffer(99), [sampler.obtain_samples(0, 4) for _ in range(3)]
    for batch in batches:
        replay.add(batch)
    assert replay.sample_sequences(1, 12).rewards.tolist() == [list(range(1, 13))]
    expected = mps.EpisodeBatch.concatenate(*batches).next_observations
    np.testing.assert_array_equal(replay.transitions().next_observations, expected)


def test_each_agent_has_a_stream_of_its_own(make_local):
    sampler = make_local(games.Legal(5), games.simple_spread, worker_class=mps.FragmentWorker)
    replay = mps.ReplayBuffer(999, 0)
    for _ in range(5):
        replay.add((batch := sampler.obtain_samples(0, 4))["default"])
    found = replay.sample_sequences(50, 10)
    assert found.is_first[:, 7].all() and found.truncations[:, 6].all()
    assert (found.observations[:, 1:7] == found.next_observations[:, :6]).all()
    with pytest.raises(TypeError, match=r"batch\[policy_id\]"):
        replay.add(batch)


def fragments(make_local, env):
    options = {"n_workers": 1, "worker_class": mps.FragmentWorker, "seed": 0}
    sampler = make_local(lambda _: np.zeros(1, int), env, **options)
    return lambda steps: sampler.obtain_samples(0, steps)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (9, 10, 4), np.uint8),
        spaces.Box(0, 0, (2, 5, 6, 3)),
        spaces.Discrete(5),
        spaces.Dict(a=spaces.Tuple([spaces.Text(4), spaces.Sequence(spaces.Box(0, 1, (2,)))])),
    ],
)
def test_observations_come_back_as_they_were(make_local, space):
    collect = fragments(make_local, lambda: Spaces({"observations": space}))
    batches, replay = [collect(4) for _ in range(3)], mps.ReplayBuffer(12)
    for batch in batches:
        replay.add(batch)
    found = pickle.loads(pickle.dumps(replay)).transitions()
    for name in "observations", "next_observations":
        expected = getattr(mps.EpisodeBatch.concatenate(*batches), name)
        assert gymnasium.utils.env_checker.data_equivalence(getattr(found, name), expected, True)


class Noise(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(256, size=(84, 84), dtype=np.uint8), 0.0, False, False, {}


@pytest.mark.parametrize("frames_last", [False, True])
def test_a_stacked_atari_step_takes_under_8_kb(make_local, frames_last):
    def make():
        env = gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.TimeLimit(Noise(), 90), 4)
        if not frames_last:
            return env
        space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
        return gymnasium.wrappers.TransformObservation(env, lambda x: np.moveaxis(x, 0, 2), space)

    collect, replay = fragments(make_local, make), mps.ReplayBuffer(200)
    batches = [collect(5) for _ in range(120)]
    tracemalloc.start()
    try:
        for batch in batches:
            replay.add(batch)
        size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 84 * 84 < size / 200 < 8000 and len(pickle.dumps(replay)) / 200 < 8000
    np.testing.assert_array_equal(replay.transitions().observations[-5:], batch.observations)


def test_an_observation_is_stored_once_however_short_the_fragments(make_local):
    collect, replay = fragments(make_local, Noise), mps.ReplayBuffer(50)
    for _ in range(80):
        replay.add(collect(1))
    assert len(replay.state_dict()["observations"]["arrays"][0]) == 51


def test_draws_and_weights_follow_the_priorities(make_local):
    collect, replay = fragments(make_local, Counter), mps.ReplayBuffer(132, 0, alpha=0.5)
    replay.add(collect(140))
    replay.add(collect(2))
    errors = np.arange(1.0, 141) * (-1) ** np.arange(140)
    replay.update_priorities(np.arange(140)[::-1], errors[::-1])  # the first ten are gone
    replay.add(collect(1))
    priorities = np.sqrt([*abs(errors[11:]), 1, 1, 140])  # a new step gets the highest so far
    chances = priorities / priorities.sum()
    found = replay.sample(100_000, beta=0.4)
    counts = np.bincount(found.indices - 11)
    assert (abs(counts - 1e5 * chances) < 4 * np.sqrt(1e5 * chances)).all()
    weights = (132 * chances[found.indices - 11]) ** -0.4
    np.testing.assert_allclose(found.weights, weights / weights.max(), rtol=1e-5)


def test_a_capacity_that_cannot_fit_is_refused_at_once(make_local, monkeypatch):
    with pytest.raises(MemoryError, match="Lower its capacity"):
        mps.ReplayBuffer(10**15)
    monkeypatch.setattr("mpsampler.data.replay.buffer.available_memory", lambda: 10**6)
    with pytest.raises(MemoryError, match="to under 140"):
        mps.ReplayBuffer(1000).add(fragments(make_local, Noise)(1))


def test_mistakes_are_named_and_change_nothing(make_local):
    replay = mps.ReplayBuffer(9, alpha=1)
    with pytest.raises(ValueError, match="is empty"):
        replay.sample(1)
    replay.add(fragments(make_local, Counter)(5))
    before = replay.state_dict()
    for call, message in [
        (lambda: replay.add(fragments(make_local, Noise)(1)), r"uint8\[84, 84\] for float32\[3\]"),
        (lambda: replay.add(World(0).batch([(0, 1, "cut")])), "unlike those in the buffer"),
        (lambda: replay.update_priorities([0], [np.nan]), "1 finite numbers"),
        (lambda: replay.update_priorities([5], [1]), "from this buffer"),
        (lambda: replay.transitions(n_step=0), "n_step must be at least 1"),
        (lambda: replay.transitions(discount=99), "between 0 and 1"),
        (lambda: mps.ReplayBuffer(9).update_priorities([0], [1]), "no priorities"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    np.testing.assert_equal(replay.state_dict(), before)
