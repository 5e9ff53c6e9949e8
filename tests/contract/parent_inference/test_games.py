"""Multi-agent envs and leagues whose policies act in the parent."""

import numpy as np
import pytest

import mpsampler as mps
from mpsampler.ipc.waiting import ORDERED
from mpsampler.samplers.parent_inference import InferenceServer
from tests import games
from tests.contract.test_stream import FRAGMENTS, read
from tests.doubles import (
    SwappableSums,
    contents,
)
from tests.failures.helpers import wait_until


class LastLegal(SwappableSums):
    """Takes a legal action that depends on the agent's own past."""

    def get_actions(self, observations):
        masks = observations["action_mask"] if isinstance(observations, dict) else np.ones((1, 3))
        scores = (np.arange(masks.shape[1]) + self.state[:, :1]) % masks.shape[1] + 1
        return (scores * masks).argmax(1), {"state": self.state}


@pytest.mark.parametrize("env", [games.ComeAndGo, games.tictactoe])
def test_games_with_masks_and_state(make_any, make_local, env):
    def run(make, **kwargs):
        agents = mps.PolicyMap({"ant": LastLegal(), "bee": LastLegal()}, lambda agent: agent[0])
        agents = agents if env is games.ComeAndGo else LastLegal()
        sampler = make(agents, games.keeping_seeds(env), **FRAGMENTS, **kwargs)
        batches = [sampler.obtain_samples(0, 30) for _ in range(2)]
        assert games.replay(env, batches, sampler.call("seeds")) == sampler.total_env_steps
        return [{key: contents(own) for key, own in batch.items()} for batch in batches]

    assert run(make_any, inference="parent") == run(make_local)


class ByAge:
    """For ``games.ComeAndGo``. It draws nothing, and acts on each row alone."""

    def __init__(self, value):
        self.value = value

    def get_actions(self, observations):
        if isinstance(observations, dict):
            return observations["action_mask"][:, 1], {"by": observations["observation"][:, 0]}
        actions = (observations[:, 0] + self.value).astype(int) % 3
        return actions, {f"by {self.value}": observations[:, 2]}


def each_policys(batch):
    return {key: contents(own) for key, own in batch.items()}


@pytest.mark.parametrize("n_ants", [1, 11], ids=["two policies", "more than have tables"])
def test_agents_that_come_and_go_get_their_own_answers(make_processes, make_local, n_ants):
    def run(make, **kwargs):
        policies = {"bee": ByAge(0)} | {ant: ByAge(ant) for ant in range(n_ants)}
        agents = mps.PolicyMap(
            policies, lambda agent: "bee" if "bee" in agent else agent[1] % n_ants
        )
        sampler = make(agents, games.ComeAndGo, n_workers=4, **FRAGMENTS, **kwargs)
        batches = [sampler.obtain_samples(0, steps) for steps in (12, 300, 300)]
        batches += [sampler.obtain_samples(0, 120, {0: ByAge(20)}) for _ in range(2)]
        return list(map(each_policys, batches))

    assert run(make_processes, inference="parent") == run(make_local)


def test_games_take_no_messages_and_a_seed_repeats_once_they_have_tables(make_processes):
    agents = mps.PolicyMap({"ant": games.Legal(3), "bee": games.Legal(5)}, lambda agent: agent[0])
    sampler = make_processes(agents, games.ComeAndGo, n_workers=4, n_envs=3, inference="parent")
    runs, messages = [], []
    for _ in range(3):
        runs.append(sampler.obtain_episodes(24, seed=1))
        messages.append(sampler.stats.messages)
    for key in agents.policies:
        for batch in runs[1:]:
            assert batch[key].actions.tolist() == runs[0][key].actions.tolist()
            assert (batch[key].agent_infos["rows"] == runs[0][key].agent_infos["rows"]).all()
    assert messages[0] > messages[2] == 8 if ORDERED else messages[0] == messages[2]


def test_a_league_in_a_stream_never_runs_out_of_tables(make_processes, monkeypatch):
    def counting(server, *arguments):
        letters.append(arguments)
        return answer_letters(server, *arguments)

    letters, answer_letters = [], InferenceServer._answer_letters
    monkeypatch.setattr(InferenceServer, "_answer_letters", counting)
    agents = mps.PolicyMap({"player_1": games.Legal(9), "player_2": games.Legal(9)}, str)
    sampler = make_processes(agents, games.tictactoe, n_workers=1, n_envs=4, inference="parent")
    with sampler.stream(40) as stream:
        for value in range(1, 11):
            stream.update({"player_2": games.Legal(9, value)})
            while set(next(stream)["player_2"].agent_infos["value"]) != {value}:
                pass
        letters.clear()
        read(stream, 8)
    assert not letters


class Endless(games.ComeAndGo):
    def step(self, actions):
        observations, infos = self.tell(self.agents, actions)
        never = dict.fromkeys(actions, False)
        return observations, dict.fromkeys(actions, 0), never, never, infos


@pytest.mark.parametrize("how", ["call", "submit"])
def test_a_replaced_policy_plays_on_as_it_was_when_it_left(make_processes, how):
    ant, update = games.Legal(3), {"ant": games.Legal(3, 2)}
    agents = mps.PolicyMap({"ant": ant, "bee": games.Legal(5)}, lambda agent: agent[0])
    sampler = make_processes(agents, Endless, inference="parent", **FRAGMENTS)
    sampler.obtain_samples(0, 6)
    if how == "submit":
        sampler.submit(6, update).result()
    else:
        sampler.obtain_samples(0, 6, update)
    ant.value = 9
    ants = sampler.obtain_samples(0, 6)["ant"]
    assert set(ants.policy_versions) == set(ants.agent_infos["value"]) == {0}


def test_a_replaced_policy_plays_on_with_the_weights_of_each_workers_version(make_processes):
    agents = mps.PolicyMap({"ant": games.Legal(3), "bee": games.Legal(5)}, lambda agent: agent[0])
    sampler = make_processes(agents, Endless, inference="parent", **FRAGMENTS)
    seen = set()
    with sampler.stream(3, max_pending=1) as stream:
        # One worker takes the parameters, and the other is paused until the policy has left.
        for update in {"ant": {"value": 1}}, {"ant": games.Legal(3, 2)}, None, None, None:
            wait_until(lambda: stream.pending == 2)
            stream.update(update)
            ants = next(stream)["ant"]
            seen.add((ants.policy_versions[0], ants.agent_infos["value"][0]))
    assert seen == {(0, 0), (1, 1)}
