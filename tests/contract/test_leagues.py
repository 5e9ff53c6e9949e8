"""Matchmakers, results, and policies that come and go."""

import gc
import os
import pickle
import random
import signal

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo import ParallelEnv

import mpsampler as mps
from mpsampler.store import EpisodeStore, StoreWriter
from tests import games
from tests.failures.helpers import wait_until
from tests.games import ComeAndGo, Legal

FRAGMENTS = {"worker_class": mps.FragmentWorker}
everywhere = pytest.mark.parametrize("inference", ["workers", "parent"])


class Duel(ParallelEnv):
    """Each agent earns its action. Both observe the time, and "late" joins after two steps."""

    metadata, render_mode = {}, None

    def __init__(self, length=4, late=False):
        self.length, self.late, self.possible_agents = length, late, ["a", "b"]

    def observation_space(self, agent):
        return Box(0, 99, (1,), np.float64)

    def action_space(self, agent):
        return Discrete(1000)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a", "b"]
        return dict.fromkeys(self.agents, np.zeros(1)), {}

    def step(self, actions):
        self.t += 1
        here = self.agents + ["late"] * (self.late and self.t == 2)
        over = self.t == self.length
        self.agents = [] if over else here
        observations = dict.fromkeys(here, np.full(1, float(self.t)))
        return observations, actions, dict.fromkeys(here, over), dict.fromkeys(here, False), {}


class Plays:
    """Always takes one action. Parameters may be partial, and must have its own shape."""

    def __init__(self, action, size=1):
        self.action, self.size, self.bonus = action, size, 0

    def set_param_values(self, params):
        if "action" in params:
            self.action = params["action"].reshape(self.size)[0]
        self.bonus = params.get("bonus", self.bonus)

    def get_actions(self, observations):
        return np.full(len(observations), self.action + self.bonus), {}


def action(value, size=1):
    return {"action": np.full(size, value)}


def first_against_newest(agent_ids, policy_ids, rng):
    return {agent: policy_ids[0 if agent == "a" else -1] for agent in agent_ids}


def learner_in_either_seat(agent_ids, policy_ids, rng):
    return dict(zip(agent_ids, rng.permutation(["new", rng.choice(policy_ids[1:])]), strict=True))


def league(**policies):
    policies = {key: Plays(value) for key, value in policies.items()}
    return mps.PolicyMap(policies, matchmaker=first_against_newest)


def played(batch):
    return {key: set(own.actions.tolist()) for key, own in batch.items()}


class DrawsBothSeats:
    def __call__(self, agent):
        if agent == "player_1":
            self.ids = random.sample(["new", "old"], 2)
        return self.ids[agent == "player_2"]


@pytest.mark.parametrize(
    "choice", [{"matchmaker": learner_in_either_seat}, {"mapping_fn": DrawsBothSeats()}]
)
def test_seats_of_a_game_are_chosen_together(make_local, choice):
    agents = mps.PolicyMap({"new": Legal(9), "old": Legal(9)}, **choice)
    batch = make_local(agents, games.tictactoe, n_workers=1, n_envs=8).obtain_episodes(40)
    seats = {tuple(game[f"player_{n}"][0] for n in (1, 2)) for game in batch.results()}
    assert seats == {("new", "old"), ("old", "new")}
    assert {type(key) for key in batch} == {str}


def test_matches_follow_from_the_episodes_seed(make_local):
    policies = {key: Plays(value) for value, key in enumerate(["new", *"pqrs"])}
    agents = mps.PolicyMap(policies, matchmaker=learner_in_either_seat)
    one, many, other = (
        make_local(agents, Duel, n_workers=n, n_envs=n, seed=n).obtain_episodes(12, seed=seed)
        for n, seed in [(1, 0), (3, 0), (1, 1)]
    )
    assert one.results() == many.results() != other.results()
    assert len({str(game) for game in one.results()}) > 3


def test_matchmaker_is_asked_once_and_then_only_for_unlisted_agents(make_local):
    def matchmaker(agent_ids, policy_ids, rng):
        return dict.fromkeys(agent_ids, "+".join(agent_ids))

    def listed():
        env = Duel(late=True)
        env.possible_agents = ["a", "late", "b", "never"]
        return env

    policies = {key: Plays(1) for key in ("a+b", "late", "a+late+b+never")}
    agents = mps.PolicyMap(policies, matchmaker=matchmaker)
    [game] = make_local(agents, listed).obtain_episodes(1).results()
    assert {policy_id for policy_id, _ in game.values()} == {"a+late+b+never"}
    [game] = make_local(agents, lambda: Duel(late=True)).obtain_episodes(1).results()
    assert game == {"a": ("a+b", 4), "b": ("a+b", 4), "late": ("late", 2)}
    by_name = mps.PolicyMap({key: Plays(1) for key in ("a", "b", "late")})
    assert len(make_local(by_name, listed).obtain_episodes(1)) == 3


def test_results_are_the_rewards_of_a_plain_loop(make_local):
    agents = mps.PolicyMap({"ant": Legal(3), "bee": Legal(5)}, lambda agent: agent[0])
    sampler = make_local(agents, games.keeping_seeds(ComeAndGo), n_envs=2, **FRAGMENTS)
    batches = [sampler.obtain_samples(0, 20) for _ in range(4)]
    games.replay(ComeAndGo, batches, sampler.call("seeds"))
    steps = {k: v for place in games.recorded_steps(batches).values() for k, v in place.items()}
    joined = mps.MultiAgentBatch.concatenate(*batches)
    for episode, game in zip(joined.episode_ids, joined.results(), strict=True):
        sums = {agent: sum(step[2] for step in own) for agent, own in steps[episode].items()}
        assert game == {agent: (agent[0], pytest.approx(own)) for agent, own in sums.items()}
    with pytest.raises(ValueError, match="Several episodes have the id"):
        mps.MultiAgentBatch.concatenate(joined, joined).results()


class OwnRollout(mps.VecWorker):
    def rollout(self):
        return super().rollout()


@pytest.mark.parametrize("worker_class", [mps.VecWorker, OwnRollout])
def test_results_count_blinds_and_players_that_never_act(make_local, worker_class, tmp_path):
    class Poker(mps.MultiAgentEnv):
        observation_space = action_space = Discrete(9)
        possible_agents = ("a", "b", "c")

        def reset(self, *, seed=None, options=None):
            return {"a": 0}, {}

        def step(self, actions):
            if "a" in actions:
                return {"b": 0}, {"b": -1}, {}, {}, {}
            return {}, {"a": -2, "b": -4, "c": 7}, {"__all__": True}, {}, {}

    sampler = make_local(league(x=0, y=0), Poker, worker_class=worker_class)
    batch = pickle.loads(pickle.dumps(sampler.obtain_episodes(3)))
    assert batch.results() == [{"a": ("x", -2), "b": ("y", -5), "c": ("y", 7)}] * 3
    with StoreWriter(tmp_path / "games") as writer:
        writer.add(batch)
    assert [game.results()[0] for game in EpisodeStore(tmp_path / "games")] == batch.results()


@everywhere
def test_running_games_finish_with_what_they_began_with(make_any, inference):
    agents = league(me=1, foe=2)
    sampler = make_any(agents, lambda: Duel(late=True), inference=inference, **FRAGMENTS)
    batches = [sampler.obtain_samples(0, 2)]
    batches.append(sampler.obtain_samples(0, 2, {"foe": Plays(3), "me": action(5)}))
    batches.append(sampler.obtain_samples(0, 6, {"foe": action(4)}))
    sampler.remove_policy("foe")
    batches.append(sampler.obtain_samples(0, 8, {"next": Plays(6)}))
    assert [played(batch) for batch in batches] == [
        {"me": {1}, "foe": {2}},
        {"me": {5}, "foe": {2}},
        {"me": {5}, "foe": {2, 4}},
        {"me": {5}, "foe": {4}, "next": {6}},
    ]
    foe = batches[2]["foe"]
    assert foe.actions.tolist() == [2, 2, 2, 2, 4] * 2
    assert foe.policy_versions.tolist() == [0, 0, 2] * 2 and sampler.agent_version == 4
    joined = mps.MultiAgentBatch.concatenate(*batches)
    assert joined.results()[0] == {"a": ("me", 16), "b": ("foe", 8), "late": ("foe", 4)}
    assert list(agents.policies) == ["me", "foe"]


@everywhere
def test_an_added_policy_is_a_snapshot(make_local, inference):
    learner = Plays(1)
    agents = mps.PolicyMap({"me": learner}, matchmaker=first_against_newest)
    sampler = make_local(agents, Duel, inference=inference)
    sampler.obtain_episodes(1, {"old": learner})
    learner.action = 2
    assert played(sampler.obtain_episodes(1, {"me": action(2)})) == {"me": {2}, "old": {1}}


def test_parameters_for_one_of_an_objects_ids_are_refused_in_the_parent(make_local):
    both = dict.fromkeys("ab", Plays(1))
    sampler = make_local(mps.PolicyMap(both), Duel, inference="parent")
    with pytest.raises(ValueError, match="for 'a' would change 'b' too"):
        sampler.obtain_episodes(1, {"a": action(2)})
    with pytest.raises(ValueError, match="for 'b' would change 'a' too"):
        sampler.obtain_episodes(1, {"a": action(2), "b": action(3)})
    assert played(sampler.obtain_episodes(1)) == {"a": {1}, "b": {1}}
    batch = sampler.obtain_episodes(1, {"a": action(3), "b": action(3)})
    assert played(batch) == {"a": {3}, "b": {3}}


def test_added_policies_get_noise_of_their_own(make_local):
    sampler = make_local(league(me=0), games.simple_spread)
    batch = sampler.obtain_exact_episodes(1, {"me": Legal(5)})["me"]
    first, second = (batch.actions[np.repeat(batch.worker_ids, 7) == w] for w in (0, 1))
    assert (first != second).any()


ids = st.sampled_from("pqr")
operations = st.lists(
    st.dictionaries(ids, st.sampled_from(["policy", "action", "bonus"]), min_size=1) | ids,
    max_size=10,
)


class Everyone(Duel):
    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, [0, 1, 2]
        self.possible_agents = self.agents
        return dict.fromkeys(self.agents, np.zeros(1)), {}


def in_order(agent_ids, policy_ids, rng):
    return {agent: policy_ids[agent % len(policy_ids)] for agent in agent_ids}


@pytest.mark.slow
@everywhere
@settings(max_examples=25)
@given(operations)
def test_a_copy_has_the_present_policies_after_any_changes(inference, history):
    model = {"p": Plays(0), "q": Plays(0)}

    def check(batch):
        order = [list(model)[agent % len(model)] for agent in range(3)]
        expected = {a: (k, model[k].action + model[k].bonus) for a, k in enumerate(order)}
        assert batch.results() == [expected]

    agents = mps.PolicyMap({"p": Plays(0), "q": Plays(0)}, matchmaker=in_order)
    with mps.LocalSampler(agents, lambda: Everyone(1), n_workers=1, inference=inference) as sampler:
        for n, operation in enumerate(history, 2):
            if isinstance(operation, str):
                if operation in model and len(model) > 1:
                    sampler.remove_policy(operation)
                    del model[operation]
                continue
            update = {}
            for key, kind in operation.items():
                if kind == "policy" or key not in model:
                    update[key], model[key] = Plays(n, n), Plays(n, n)
                else:
                    own = action(n, model[key].size) if kind == "action" else {"bonus": 20 * n}
                    model[key].set_param_values(update.setdefault(key, own))
            check(sampler.obtain_episodes(1, update))
        with pickle.loads(pickle.dumps(sampler)) as copy:
            check(copy.obtain_episodes(1))
            check(sampler.obtain_episodes(1))


@everywhere
def test_submitted_changes_reach_a_rebuilt_worker(make_processes, inference):
    sampler = make_processes(league(me=1, gone=2), Duel, inference=inference)
    updates = {"x": Plays(3)}, {"x": action(4)}, {"y": Plays(5)}, {"me": Plays(6)}
    futures = [sampler.submit(8, update) for update in updates]
    assert [played(future.result()) for future in futures] == [
        {"me": {1}, "x": {3}},
        {"me": {1}, "x": {4}},
        {"me": {1}, "y": {5}},
        {"me": {6}, "y": {5}},
    ]
    sampler.remove_policy("y")
    os.kill(sampler.worker_pids[0], signal.SIGKILL)
    assert played(sampler.obtain_exact_episodes(1)) == {"me": {6}, "x": {4}}
    assert sampler.restarts == 1


def test_request_that_builds_on_an_undone_change_fails_too(make_processes, tmp_path):
    class Waits(Duel):
        def step(self, actions):
            wait_until((tmp_path / "go").exists)
            return super().step(actions)

    sampler = make_processes(league(me=1, foe=2), Waits, n_workers=1)
    updates = None, {"foe": Plays(3), "me": action(0, 2)}, {"foe": action(4)}
    _, bad, later = (sampler.submit(4, update) for update in updates)
    (tmp_path / "go").touch()
    assert "undone in every worker" in str(bad.exception().__notes__)
    assert "builds on an earlier request" in str(later.exception())
    assert played(sampler.obtain_episodes(1, {"me": action(5)})) == {"me": {5}, "foe": {2}}


@everywhere
def test_a_stream_plays_each_game_with_one_opponent(make_processes, inference):
    options = {"inference": inference, "observation_filter": mps.MeanStdFilter(), **FRAGMENTS}
    sampler, batches = make_processes(league(me=0, foe=1), lambda: Duel(7), **options), []
    with sampler.stream(3) as stream:
        for n in range(2, 8):
            sampler.observation_filter |= {n: mps.MeanStdFilter()}
            stream.update({n: Plays(n)})
            sampler.remove_policy("foe" if n == 2 else n - 1)
            while not (batches and n in batches[-1]):
                batches.append(next(stream))
        batches += stream.drain()
    joined = mps.MultiAgentBatch.concatenate(*batches)
    assert all(own == {{"me": 0, "foe": 1}.get(key, key)} for key, own in played(joined).items())
    seats = [
        (episode, key) for key in joined.keys() - {"me"} for episode in joined[key].episode_ids
    ]
    assert len(set(seats)) == len(set(joined.episode_ids))
    assert set(sampler.observation_filter) == {"me", 7}


def test_a_leaving_policy_keeps_its_filter(make_local):
    options = {"n_workers": 1, "observation_filter": mps.MeanStdFilter(), **FRAGMENTS}
    sampler = make_local(league(me=0, foe=1), lambda: Duel(9), **options)
    sampler.obtain_samples(0, 3)
    used = sampler.observation_filter["foe"]
    sampler.obtain_samples(0, 3)
    sampler.remove_policy("foe")
    observations = sampler.obtain_samples(0, 3)["foe"].observations
    np.testing.assert_allclose(observations[:, 0], (np.arange(6, 9) - used.mean) / used.std, 1e-6)
    assert list(sampler.observation_filter) == ["me"]


@everywhere
def test_a_snapshot_needs_a_filter_and_sees_what_its_original_saw(make_local, inference):
    options = {"n_workers": 1, "observation_filter": mps.MeanStdFilter(), "inference": inference}
    sampler, seen = make_local(league(me=1), Duel, **options), np.arange(4.0)
    sampler.obtain_samples(0, 4)
    with pytest.raises(ValueError, match="'old' has no observation filter"):
        sampler.obtain_samples(0, 4, {"me": action(2), "old": Plays(1)})
    with sampler.stream(4) as stream:
        assert played(next(stream)) == {"me": {1}}
        with pytest.raises(ValueError, match="'old' has no observation filter"):
            stream.update({"old": Plays(1)})
        sampler.observation_filter |= {"old": sampler.observation_filter["me"]}
        stream.update({"old": Plays(1)})
        observations = next(stream)["old"].observations
    np.testing.assert_allclose(observations[:, 0], (seen - seen.mean()) / seen.std(), 1e-6)


class Snapshot(Plays):
    pass


@everywhere
def test_nothing_grows_with_the_policies_ever_added(make_local, inference):
    options = {"inference": inference, "observation_filter": mps.MeanStdFilter(), **FRAGMENTS}
    sampler, sizes = make_local(league(me=0, s10=0), Duel, n_workers=1, **options), []
    for n in range(11, 51):
        sampler.observation_filter |= {f"s{n}": mps.MeanStdFilter()}
        sampler.obtain_samples(0, 3, {"me": action(n), f"s{n}": Snapshot(n)})
        sampler.remove_policy(f"s{n - 1}")
        if n in (30, 50):
            gc.collect()
            alive = sum(type(obj) is Snapshot for obj in gc.get_objects())
            sizes.append((alive, len(pickle.dumps(sampler.__getstate__()["recipes"]))))
    assert sizes[0] == sizes[1] and sizes[0][0] <= 4


@everywhere
def test_default_id_takes_updates(make_local, closing, inference):
    sampler = make_local(Plays(0), Duel, inference=inference)
    assert played(sampler.obtain_episodes(2, {"default": action(1)})) == {"default": {1}}
    assert played(sampler.obtain_episodes(2, action(2))) == {"default": {2}}
    assert played(sampler.obtain_episodes(2, {"default": Plays(3)})) == {"default": {3}}
    sampler.obtain_episodes(2, {"default": {"bonus": 1}})
    assert played(closing(pickle.loads(pickle.dumps(sampler))).obtain_episodes(2)) == {
        "default": {4}
    }


def test_each_worker_may_have_its_own_policies(make_local):
    sampler = make_local([league(me=1), Plays(2)], Duel)
    batch = sampler.obtain_exact_episodes(1, [{"foe": Plays(3)}, {"default": action(4)}])
    assert played(batch) == {"me": {1}, "foe": {3}, "default": {4}}


@everywhere
def test_bad_changes_are_named_and_change_nothing(make_local, inference):
    sampler = make_local(league(me=1), Duel, inference=inference)
    for update, error, message in [
        ({"me": action(2), "you": action(2)}, ValueError, r"but have \{'you'\}"),
        ({"me": 3, "you": Plays(2)}, TypeError, "for 'me' must be a policy, or parameters"),
        (np.zeros(2), ValueError, r"a dict with keys from \['me'\]"),
        ([{"you": Plays(2)}] * 3, (ValueError, TypeError), "list"),
        ({"you": Plays(2), "me": action(2, 5)}, (mps.WorkerError, ValueError), "reshape"),
    ]:
        with pytest.raises(error, match=message):
            sampler.obtain_episodes(2, update)
    with pytest.raises(ValueError, match="no policy 'you' to remove"):
        sampler.remove_policy("you")
    with pytest.raises(ValueError, match="'me' is the last policy"):
        sampler.remove_policy("me")
    assert played(sampler.obtain_episodes(2)) == {"me": {1}} and sampler.agent_version == 0
    with pytest.raises(TypeError, match="remove_policy needs a PolicyMap"):
        make_local(Plays(0), Duel, inference=inference).remove_policy("default")


@everywhere
def test_a_removal_outlasts_a_bad_request(make_local, inference):
    sampler = make_local(league(me=1, foe=2, last=3), Duel, inference=inference)
    sampler.remove_policy("last")
    for steps, update in (4, {"me": action(2, 5)}), (10**15, {"x": Plays(4)}):
        with pytest.raises((mps.WorkerError, ValueError), match=r"reshape|max_batch_bytes"):
            sampler.obtain_samples(0, steps, update)
        assert played(sampler.obtain_episodes(2)) == {"me": {1}, "foe": {2}}


def test_a_removal_that_is_undone_gives_the_filter_back(make_local):
    options = {"n_workers": 1, "observation_filter": mps.MeanStdFilter()}
    sampler = make_local(league(me=1, foe=2), Duel, **options)
    with sampler.stream(4) as stream:
        next(stream)
        stream.update({"me": action(2, 5)})
        sampler.remove_policy("foe")
        with pytest.raises(mps.WorkerError, match="all others since agent version 0"):
            next(stream)
    seen, observations = np.arange(4.0), sampler.obtain_episodes(1)["foe"].observations
    np.testing.assert_allclose(observations[:, 0], (seen - seen.mean()) / seen.std(), 1e-6)


@pytest.mark.parametrize(
    ("seats", "message"),
    [
        ({"a": "me"}, r"gave no policy to the agents \['b'\]"),
        ({"a": "me", "b": None}, "'b' is mapped to None"),
        ({"a": "me", "b": ["me"]}, r"'b' is mapped to \['me'\]"),
        (["me", "me"], "not a dict from agents to policy ids"),
    ],
)
def test_bad_matches_are_named(make_local, seats, message):
    def matchmaker(agent_ids, policy_ids, rng):
        return {"a": "me", "b": "foe"} if "foe" in policy_ids else seats

    sampler = make_local(mps.PolicyMap({"me": Plays(1)}, matchmaker=matchmaker), Duel)
    with pytest.raises(mps.WorkerError, match=f"while choosing the policies.*{message}"):
        sampler.obtain_episodes(2)
    assert played(sampler.obtain_episodes(2, {"foe": Plays(2)})) == {"me": {1}, "foe": {2}}
    with pytest.raises(TypeError, match="not both"):
        mps.PolicyMap({"me": Plays(1)}, str, matchmaker=matchmaker)


def test_each_episode_may_have_its_own_parameters_and_opponent(make_local):
    sampler = make_local(league(me=1, foe=2), lambda: Duel(1), n_workers=1)
    parameters = [{"me": action(3)}, {"foe": Plays(4)}, {"foe": action(5)}, {"x": Plays(6)}]
    results = sampler.obtain_episodes(4, parameters=parameters).results()
    assert [(game["a"][1], *game["b"]) for game in results] == [
        (3, "foe", 2),
        (1, "foe", 4),
        (1, "foe", 5),
        (1, "x", 6),
    ]
    assert played(sampler.obtain_episodes(1)) == {"me": {1}, "foe": {2}}
    single = make_local(Plays(0), Duel).obtain_episodes(1, parameters=[{"default": action(7)}])
    assert played(single) == {"default": {7}}


@everywhere
def test_add_policy_needs_no_call_that_collects(make_local, inference):
    agents = mps.PolicyMap({"me": Plays(1)}, matchmaker=first_against_newest)
    sampler = make_local(agents, Duel, n_workers=1, inference=inference)
    sampler.add_policy("foe", Plays(2))
    assert sampler.obtain_episodes(1).results() == [{"a": ("me", 4), "b": ("foe", 8)}]
    with sampler.stream(4) as stream:
        sampler.add_policy("next", Plays(3))
        assert next(stream).results() == [{"a": ("me", 4), "b": ("next", 12)}]
    with pytest.raises(TypeError, match="add_policy needs a policy"):
        sampler.add_policy("foe", action(5))
    with pytest.raises(TypeError, match="add_policy needs a PolicyMap"):
        make_local(Plays(0), Duel, inference=inference).add_policy("foe", Plays(1))


def test_a_subclassed_worker_keeps_the_version_of_a_policy_that_has_left(make_local):
    class Subclass(mps.FragmentWorker):
        def rollout(self):
            return super().rollout()

    agents = mps.PolicyMap({"all": Legal(5, 0)}, lambda agent: "all")
    sampler = make_local(agents, games.simple_spread, n_workers=1, worker_class=Subclass)
    sampler.obtain_samples(0, 2)
    batch = sampler.obtain_samples(0, 30, {"all": Legal(5, 1)})["all"]
    assert set(batch.policy_versions) == {0, 1}
    assert list(np.repeat(batch.policy_versions, batch.lengths)) == list(batch.agent_infos["value"])
