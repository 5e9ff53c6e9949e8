"""PettingZoo envs against plain PettingZoo loops."""

import os
import pickle
import random
import signal

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import mpsampler as mps
from tests import games
from tests.doubles import contents, zero_policy
from tests.games import ComeAndGo, Legal


def insects(ant=None):
    return mps.PolicyMap({"ant": ant or Legal(3), "bee": Legal(5)}, lambda agent: agent[0])


def self_play():
    return mps.PolicyMap(
        {"new": Legal(9), "old": Legal(9)}, lambda _: random.choice(["new", "old"])
    )


GAMES = {
    "come and go": (ComeAndGo, insects),
    "simple_spread": (games.simple_spread, lambda: Legal(5)),
    "spread in turns": (games.spread_in_turns, lambda: Legal(5)),
    "tic-tac-toe": (games.tictactoe, self_play),
}
WHOLE = {"worker_class": mps.MultiAgentWorker, "n_envs": 2}
FRAGMENTS = {**WHOLE, "worker_args": {"timesteps_per_call": 1}}


def check_replay(make, game, kwargs, limit=None):
    env, agents = GAMES[game]
    sampler = make(agents(), games.keeping_seeds(env), max_episode_length=limit, **kwargs)
    batches = [sampler.obtain_samples(0, n, None) for n in (120, 4, 8, 60)]
    assert all(b.env_steps >= n for b, n in zip(batches, (120, 4, 8, 60), strict=True))
    played = games.replay(env, batches, sampler.call("seeds"), limit)
    assert played == sampler.total_env_steps == sum(batch.env_steps for batch in batches)
    for batch in batches:
        assert set(batch.episode_ids) == {i for own in batch.values() for i in own.episode_ids}
    return batches


@pytest.mark.parametrize("kwargs", [WHOLE, FRAGMENTS], ids=["whole", "fragments"])
@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("game", GAMES)
def test_steps_agree_with_a_plain_loop(make_local, game, kwargs, limit):
    batches = check_replay(make_local, game, kwargs, limit)
    if kwargs is FRAGMENTS and game in ("come and go", "simple_spread"):
        assert [batch.env_steps for batch in batches] == [120, 4, 8, 60]
    else:
        for own in (own for batch in batches for own in batch.values()):
            assert (own.terminations | own.truncations).sum() == len(own.lengths)


@pytest.mark.parametrize(("game", "kwargs"), [("come and go", FRAGMENTS), ("tic-tac-toe", WHOLE)])
def test_same_bytes_on_every_sampler(make_any, make_local, game, kwargs):
    ours, local = (check_replay(make, game, kwargs) for make in (make_any, make_local))
    for batch, expected in zip(pickle.loads(pickle.dumps(ours)), local, strict=True):
        assert {k: contents(v) for k, v in batch.items()} == {
            k: contents(v) for k, v in expected.items()
        }


def test_one_policy_acts_for_all_agents_and_envs_in_one_call(make_local):
    sampler = make_local(Legal(5), games.simple_spread, n_envs=4, worker_class=mps.FragmentWorker)
    batch = sampler.obtain_samples(0, 16, {"value": 3})
    assert list(batch) == ["default"] and batch.env_steps == 16
    own = batch["default"]
    assert set(own.agent_infos["rows"]) == {12} and set(own.agent_infos["value"]) == {3}
    assert own.agent_ids.tolist() == ["agent_0", "agent_1", "agent_2"] * 8
    assert sampler.env_spec.action_space["agent_1"].n == 5


def test_mapping_is_asked_once_per_agent_per_episode(make_local):
    agents = self_play()
    sampler = make_local(agents, games.tictactoe, n_envs=3)
    batch = sampler.obtain_exact_episodes(20, None)
    seats = [
        (e, a)
        for own in batch.values()
        for e, a in zip(own.episode_ids, own.agent_ids, strict=True)
    ]
    assert len(batch.lengths) == 40 and len(seats) == len(set(seats)) == 80
    assert all(set(own.agent_ids) == {"player_1", "player_2"} for own in batch.values())


def test_seeded_episodes_do_not_depend_on_the_worker_count(make_local):
    one, three = (
        make_local(insects(), ComeAndGo, n_workers=n, seed=n).obtain_episodes(7, seed=1)
        for n in (1, 3)
    )
    assert one.lengths.tolist() == three.lengths.tolist()
    assert all((one[key].actions == three[key].actions).all() for key in ("ant", "bee"))


def test_partial_updates_survive_a_restart_and_pickling(make_processes):
    sampler = make_processes(insects(), ComeAndGo, **FRAGMENTS)
    for update in (
        {"ant": {"value": 1}, "bee": {"value": 2}},
        {"ant": {"value": 3}},
        {"ant": {"value": 4}},
    ):
        sampler.obtain_samples(0, 8, update)
    with pytest.raises(ValueError, match=r"but have \{'wasp'\}"):
        sampler.obtain_samples(0, 8, {"wasp": {"value": 5}})
    os.kill(sampler.worker_pids[0], signal.SIGKILL)
    with pickle.loads(pickle.dumps(sampler)) as copy:
        for batch in sampler.obtain_samples(0, 40, None), copy.obtain_samples(0, 40, None):
            values = {key: set(own.agent_infos["value"]) for key, own in batch.items()}
            assert values == {"ant": {4}, "bee": {2}} and set(batch["bee"].policy_versions) == {3}


class Counts(Legal):
    """Remembers, by row, how many steps it has taken and its last action."""

    def reset(self, do_resets):
        self.state = np.where(do_resets[:, None], [0, -1], 0)

    def observe(self, actions, rewards):
        self.state = np.c_[self.state[:, 0] + 1, actions]

    def get_actions(self, observations):
        actions, infos = super().get_actions(observations)
        return actions, {**infos, "state": self.state}


class Swappable(Counts):
    def get_row_states(self):
        return {"state": self.state}

    def set_row_states(self, states):
        self.state = states["state"]


@pytest.mark.parametrize("policy", [Counts, Swappable])
@pytest.mark.parametrize("game", ["come and go", "tic-tac-toe"])
def test_state_follows_its_agent(make_local, policy, game):
    agents, key = (insects(policy(3)), "ant") if game == "come and go" else (policy(9), "default")
    sampler = make_local(agents, GAMES[game][0], **FRAGMENTS)
    params = {"ant": {"value": 1}} if key == "ant" else {"value": 1}
    own = mps.MultiAgentBatch.concatenate(
        *(sampler.obtain_samples(0, 20, params) for _ in range(6))
    )[key]
    assert set(own.agent_infos["value"]) == {1}
    assert (own.agent_infos["rows"].max() > 1) == (policy is Swappable)
    for entry in own.split():
        state, start = entry.agent_infos["state"], entry.start_steps[0]
        assert state[:, 0].tolist() == list(range(start, start + entry.lengths[0]))
        assert (state[1:, 1] == entry.actions[:-1]).all()
        if policy is Swappable:
            assert (entry.initial_states["state"] == state[:1]).all()


def test_subclass_and_retirement_keep_entries_whole(make_local):
    class Custom(mps.MultiAgentWorker):
        def rollout(self):
            if self._worker_number == 0:
                raise KeyError
            return super().rollout()

    for kwargs in WHOLE, FRAGMENTS:
        kwargs = {**kwargs, "worker_class": Custom, "on_error": "restart", "max_restarts": 0}
        sampler = make_local(insects(), games.keeping_seeds(ComeAndGo), **kwargs)
        batch = sampler.obtain_samples(0, 90, None)
        assert games.replay(ComeAndGo, [batch], sampler.call("seeds")) == batch.env_steps >= 90
        assert not batch["ant"].start_steps.any()
        assert len(set(batch.episode_ids)) == len(batch.episode_ids)


@pytest.mark.parametrize(
    ("agents", "env", "message"),
    [
        (Legal(3), ComeAndGo, r"env 0, episode 0, step 0.*'bee', 0.*policy of its own"),
        (mps.PolicyMap({"ant": Legal(3)}, lambda a: a[0]), ComeAndGo, "is mapped to 'bee'"),
        (
            insects(lambda obs: [0.5] * len(obs)),
            ComeAndGo,
            "for the policy 'ant', action holds 0.5",
        ),
        (insects(), "CartPole-v1", "needs a PettingZoo env"),
    ],
)
def test_mistakes_are_named(make_local, agents, env, message):
    with pytest.raises(mps.WorkerError, match=message):
        make_local(agents, env).obtain_samples(0, 9)


def test_one_object_under_two_ids_takes_separate_updates(make_local):
    shared = Legal(9)
    agents = mps.PolicyMap({"player_1": shared, "player_2": shared})
    batch = make_local(agents, games.tictactoe).obtain_episodes(2, {"player_1": {"value": 7}})
    assert [set(batch[agent].agent_infos["value"]) for agent in agents.policies] == [{7}, {0}]


def test_tracker_keeps_agents_apart(make_local):
    sampler, tracker = make_local(Legal(5), games.simple_spread, **FRAGMENTS), mps.EpisodeTracker()
    batches = [sampler.obtain_samples(0, 12, None) for _ in range(3)]
    returns = np.concatenate([tracker.update(batch["default"])[0] for batch in batches])
    firsts = [episodes[min(episodes)] for episodes in games.recorded_steps(batches).values()]
    expected = [sum(step[2] for step in steps) for agents in firsts for steps in agents.values()]
    np.testing.assert_allclose(returns, expected)
    with pytest.raises(ValueError, match="cannot hold agents"):
        batches[0]["default"].time_major()


def test_reward_of_an_agent_that_never_acts_is_kept(make_local):
    class Folds:
        def get_actions(self, observations):
            return [0], {}

    def factory():
        env = games.tictactoe()
        step = env.step

        def fold(action):
            step(action)
            if action is not None:
                env.unwrapped.terminations = dict.fromkeys(env.agents, True)
                env.unwrapped._cumulative_rewards = {"player_1": -1, "player_2": 1}

        env.step = fold
        return env

    batch = make_local(Folds(), factory).obtain_episodes(2)
    assert batch["default"].returns().tolist() == [-1, -1]
    assert batch.idle_rewards == [{"player_2": 1}] * 2


def test_new_map_abandons_only_episodes_that_need_a_lost_policy(make_local):
    def league(*ids):
        return mps.PolicyMap({key: Legal(5) for key in ids}, lambda _: random.choice(ids))

    sampler = make_local(league(*"abcd"), games.simple_spread, **{**FRAGMENTS, "n_envs": 8})
    first = sampler.obtain_samples(0, 16, None)
    second = sampler.obtain_samples(0, 16, league(*"abce"))
    kept = set(first.episode_ids) - set(first["d"].episode_ids)
    assert kept and set(second.episode_ids) & set(first.episode_ids) == kept


def test_mask_that_comes_late_is_an_error(make_local):
    class Late(ComeAndGo):
        def reset(self, seed=None, options=None):
            observations, infos = super().reset(seed)
            self.masks = {agent: np.ones(5) for agent in self.masks}
            return observations, {agent: {} for agent in infos}

    with pytest.raises(mps.WorkerError, match="its first info needs one too"):
        make_local(insects(), Late).obtain_episodes(1)


def test_set_task_keeps_a_games_wrappers(make_local):
    class Tasked(ComeAndGo):
        def set_task(self, task):
            self.task = task

    sampler = make_local(insects(), games.keeping_seeds(Tasked), n_workers=1)
    sampler.obtain_episodes(1, None, mps.SetTaskUpdate(Tasked, 3))
    assert sampler.call("task") == [3] and len(sampler.call("seeds")[0]) == 1


class Visited(ParallelEnv):
    """A guest comes with a reward of 100 in the second step, and may leave in the same one."""

    metadata, render_mode, possible_agents = {}, None, ("host", "guest")

    def __init__(self, stays=True):
        self.stays = stays

    def observation_space(self, agent):
        return Discrete(9)

    action_space = observation_space

    def set_task(self, task):
        self.task = task

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["host"]
        return {"host": 0}, {"host": {}}

    def step(self, actions):
        self.t += 1
        here = self.agents + ["guest"] * (self.t == 2)
        done = {agent: self.t == 3 or (agent == "guest" and not self.stays) for agent in here}
        rewards = {agent: 100.0 * (agent not in self.agents) for agent in here}
        self.agents = [agent for agent in here if not done[agent]]
        flags = dict.fromkeys(here, False)
        return dict.fromkeys(here, self.t), rewards, done, flags, {agent: {} for agent in here}


@pytest.mark.parametrize(("stays", "limit"), [(True, 2), (False, None)])
def test_reward_of_an_agent_that_joins_too_late_to_act_is_kept(make_local, stays, limit):
    sampler = make_local(zero_policy, lambda: Visited(stays), max_episode_length=limit)
    batch = sampler.obtain_episodes(1)
    assert batch["default"].agent_ids.tolist() == ["host"]
    assert batch.idle_rewards == [{"guest": 100}]


def test_set_task_and_call_reach_through_a_conversion(make_local):
    sampler = make_local(zero_policy, lambda: parallel_to_aec(Visited("long")), n_workers=1)
    sampler.obtain_episodes(1, None, mps.SetTaskUpdate(Visited, 3))
    assert sampler.call("task") == [3] and sampler.call("stays") == ["long"]


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("game", ["come and go", "tic-tac-toe"])
@pytest.mark.parametrize("inference", ["workers", "parent"])
def test_a_policy_observes_an_agents_last_step(make_local, inference, game, limit):
    agents, key = insects(Swappable(3)), "ant"
    if game == "tic-tac-toe":
        agents, key = Swappable(9), "default"
    options = {**WHOLE, "max_episode_length": limit, "inference": inference}
    own = make_local(agents, GAMES[game][0], **options).obtain_samples(0, 40)[key]
    expected = np.c_[own.lengths, own.actions[own.lengths.cumsum() - 1]]
    assert own.final_states["state"].tolist() == expected.tolist()


class NeverReset(Legal):
    """Counts each row's steps from 7, and is never told of episodes."""

    def __init__(self, n_actions):
        super().__init__(n_actions)
        self.count = np.full(1, 7)

    def get_actions(self, observations):
        self.count = self.count + 1
        return super().get_actions(observations)[0], {"count": self.count}


class OnlyObserves(NeverReset):
    def observe(self, actions, rewards):
        pass


class OnlyReports(NeverReset):
    def get_row_states(self):
        return {"count": self.count}


class OnlySwaps(OnlyReports):
    def set_row_states(self, states):
        self.count = states["count"]


@pytest.mark.parametrize(
    ("policy", "inference"),
    [
        (OnlyObserves, "workers"),
        (OnlyReports, "workers"),
        (OnlySwaps, "workers"),
        (OnlySwaps, "parent"),
    ],
)
def test_without_reset_each_agent_starts_as_the_policy_came(make_local, policy, inference):
    sampler = make_local(insects(policy(3)), ComeAndGo, inference=inference, **FRAGMENTS)
    for env_update in None, None, ComeAndGo, None:
        for entry in sampler.obtain_samples(0, 40, None, env_update)["ant"].split():
            first, n = 7 + entry.start_steps[0], entry.lengths[0]
            assert entry.agent_infos["count"].tolist() == list(range(first + 1, first + n + 1))
            if policy is not OnlyObserves:
                assert entry.initial_states["count"] == first == entry.final_states["count"] - n


def test_without_reset_a_state_must_be_there_from_the_start(make_local):
    class Late(OnlySwaps):
        def get_row_states(self):
            return {"count": self.count} if self.count[0] > 7 else {}

        def set_row_states(self, states):
            self.count = states.get("count", self.count)

    with pytest.raises(mps.WorkerError, match="Give it a reset"):
        make_local(Late(9), games.tictactoe).obtain_episodes(1)


def test_a_policy_may_play_other_spaces_in_a_later_call(make_local):
    class Renames(Visited):
        key = "first"

        def observation_space(self, agent):
            return Dict({self.key: Discrete(9)})

        def reset(self, seed=None, options=None):
            self.key, self.agents = (options or {}).get("key", self.key), ["host"]
            return {"host": {self.key: 0}}, {}

        def step(self, actions):
            self.agents = []
            return {"host": {self.key: 0}}, {}, {"host": True}, {}, {}

    sampler = make_local(lambda seen: [len(*seen)], Renames, n_workers=1)
    for key in "a", "bb":
        batch = sampler.obtain_episodes(1, reset_options=[{"key": key}])
        assert batch["default"].actions.tolist() == [len(key)]


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_length_limit_keeps_the_reward_of_an_agent_that_had_no_turn(make_local, concurrent):
    def factory():
        env = games.spread_in_turns()
        step = env.step

        def pay(action):
            step(action)
            env._cumulative_rewards.update(agent_1=1, agent_2=2)

        env.step = pay
        return env

    sampler = make_local(Legal(5), factory, max_episode_length=1, concurrent_envs=concurrent)
    expected = {f"agent_{n}": ("default", n) for n in range(3)}
    assert sampler.obtain_episodes(1).results() == [expected]


def test_a_mask_in_the_info_may_have_a_part_for_each_part_of_the_action(make_local):
    mask = {"move": np.int8([0, 1]), "say": (np.int8([1, 0]), np.int8([0, 0, 1]))}

    class Parts(Visited):
        def action_space(self, agent):
            return Dict(move=Discrete(2), say=MultiDiscrete([2, 3]))

        def reset(self, seed=None, options=None):
            return super().reset()[0], {"host": {"action_mask": mask}}

        def step(self, actions):
            self.t = 2
            return super().step(actions)

    def first_legal(observations):
        masks = observations["action_mask"]
        say = np.stack([part.argmax(1) for part in masks["say"]], 1)
        return {"move": masks["move"].argmax(1), "say": say}

    actions = make_local(first_legal, Parts).obtain_episodes(1)["default"].actions
    assert (actions["move"].tolist(), actions["say"].tolist()) == ([1], [[0, 2]])
