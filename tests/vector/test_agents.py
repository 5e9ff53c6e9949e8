"""Vector envs of games and of vector envs, against plain loops over the same envs."""

import functools
import os
import signal
import time
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

import mpsampler as mps
from mpsampler.vector.infos import InfoReader
from tests import games
from tests.doubles import STEP, TAG, CodedEnv
from tests.vector.agent_doubles import PlainLoop, Visitors
from tests.vector.doubles import SPACES, Echo, assert_same

NEXT, SAME = MODES = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
AGENTS = Visitors.possible_agents


def batched(space, rows):
    """Rows of a plain loop, put together by gymnasium."""
    observations, rewards, terminations, truncations, infos = zip(*rows, strict=True)
    helper, info = VectorEnv(), {}
    helper.num_envs = len(rows)
    for row, own in enumerate(infos):
        info = helper._add_info(info, own, row)
    stacked = concatenate(space, observations, create_empty_array(space, len(rows)))
    return stacked, np.array(rewards), np.array(terminations), np.array(truncations), info


def as_rows(envs, results):
    return batched(envs.single_observation_space, [row for own in results for row in own.values()])


def as_agents(envs, results):
    space = envs.single_observation_space
    steps = {agent: batched(space[agent], [own[agent] for own in results]) for agent in space}
    return tuple({agent: step[part] for agent, step in steps.items()} for part in range(5))


@pytest.mark.parametrize("mode", MODES)
def test_a_row_for_each_agent(closing, mode):
    envs = closing(mps.MultiprocessingVectorEnv([Visitors] * 3, autoreset_mode=mode, n_workers=2))
    loops = [PlainLoop(Visitors(), mode is SAME) for _ in range(3)]
    assert envs.num_envs == 9 and envs.observation_space.shape == (9, 4)
    envs.action_space.seed(0)
    expected = as_rows(envs, [loop.reset(seed=5 + i) for i, loop in enumerate(loops)])
    assert_same(envs.reset(seed=5), expected[::4])
    for t in range(60):
        actions = envs.action_space.sample()
        by_env = [dict(zip(AGENTS, own, strict=True)) for own in actions.reshape(3, 3)]
        expected = as_rows(envs, list(map(PlainLoop.step, loops, by_env)))
        assert_same(envs.step(actions if t % 2 else actions.tolist()), expected)


@pytest.mark.parametrize(("mode", "mixed"), [(NEXT, True), (SAME, True), (NEXT, False)])
def test_agents_apart_with_their_states(closing, mode, mixed):
    make = functools.partial(Visitors, mixed)
    envs = closing(mps.MultiAgentVectorEnv([make] * 3, autoreset_mode=mode, n_workers=2))
    loops = [PlainLoop(make(), mode is SAME) for _ in range(3)]
    assert envs.single_action_space("b") == make().action_space("b")
    assert envs.num_envs == 3 and envs.possible_agents == list(envs.action_space) == list(AGENTS)
    envs.action_space.seed(0)
    expected = as_agents(envs, [loop.reset(seed=5 + i) for i, loop in enumerate(loops)])
    assert_same(envs.reset(seed=5), expected[::4])
    final_states = 0
    for _ in range(60):
        assert_same(envs.state(), np.stack([loop.env.state() for loop in loops]))
        actions = envs.action_space.sample()
        step = envs.step(actions)
        expected = as_agents(
            envs, list(map(PlainLoop.step, loops, iterate(envs.action_space, actions)))
        )
        states, ended = step[4].pop("final_state", ()), step[4].pop("_final_state", ())
        assert_same(step, expected)
        for env in np.flatnonzero(ended):
            final_states += 1
            assert_same(states[env], loops[env].last_state)
    assert (final_states >= 30) if mode is SAME else not final_states


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("mishap", ["kill", "hang", "interrupt"])
def test_a_lost_episode_truncates_those_who_were_acting(
    closing, tmp_path, monkeypatch, mode, mishap
):
    env_fns = [functools.partial(Visitors, length=99, cue=tmp_path / "cue")] * 6
    timeout = 1.5 if mishap == "hang" else None
    envs = closing(
        mps.MultiAgentVectorEnv(env_fns, autoreset_mode=mode, n_workers=1, step_timeout=timeout)
    )
    actions = dict.fromkeys(AGENTS, np.zeros(6, int))
    envs.reset(seed=0)
    envs.state()
    last, _, terminated, _, infos = envs.step(actions)
    state = envs.state()
    acting = {a: infos[a]["present"] & (~terminated[a] | (mode is SAME)) for a in AGENTS}
    playing = np.any(list(acting.values()), axis=0)
    assert 0 < np.mean(list(acting.values())) < 1
    if mishap == "interrupt":
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(InfoReader, "dicts", Mock(side_effect=KeyboardInterrupt))
            envs.step(actions)
    else:
        (tmp_path / "cue").write_text(mishap)
    observations, rewards, terminations, truncations, infos = envs.step(actions)
    why = "episode_interrupted" if mishap == "interrupt" else "worker_restarted"
    for agent, acted in acting.items():
        info = infos[agent]["final_info"] if mode is SAME else infos[agent]
        shown = np.stack(infos[agent]["final_obs"]) if mode is SAME else observations[agent]
        assert_same(shown[playing], np.where(acted[:, None], last[agent], 0)[playing])
        assert (truncations[agent] == acted).all() and not rewards[agent].any()
        assert (terminations[agent] == ~acted)[playing].all()
        assert (info["present"] == acted)[playing].all() and info[why][playing].all()
    assert_same((infos["final_state"] if mode is SAME else envs.state())[playing], state[playing])
    if mode is NEXT:
        observations = envs.step(actions)[0]
    assert not observations["c"][playing, 0].any() and not envs.state()[playing, 0].any()
    assert envs.restarts == (mishap != "interrupt")


def test_bad_input_names_the_env_and_the_agent_and_the_rest_goes_on(closing, tmp_path):
    make = functools.partial(Visitors, churn=0)
    env_fns = [make, functools.partial(make, cue=tmp_path / "cue")]
    envs = closing(mps.MultiAgentVectorEnv(env_fns, n_workers=1))
    with pytest.raises(gym.error.ResetNeeded):
        envs.state()
    envs.reset()
    good = dict.fromkeys(AGENTS, (0, 0))
    for actions, words in [
        ([0, 0], "dict by agent"),
        ({"a": [0, 0]}, "no actions for 'c'"),
        (good | {"z": [0, 0]}, "actions for 'z'"),
        (good | {"b": [0]}, "1 actions of 'b' for 2 envs"),
        (good | {"b": 0}, "actions of 'b' are no batch"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            envs.step(actions)
    assert envs.step(good)[0]["a"][:, 0].tolist() == [1, 1]
    for mishap, words in [
        ("shape", r"agent 'a': observation has shape \(5,\)"),
        ("reward", "agent 'a': reward has shape"),
        ("stranger", "the agent 'z' is not among possible_agents"),
    ]:
        (tmp_path / "cue").write_text(mishap)
        with pytest.raises(mps.WorkerError, match=f"env 1, in step: {words}"):
            envs.step(good)
        assert envs.step(good)[3]["a"].all() and not envs.step(good)[3]["a"].any()


def test_rows_of_one_env_are_called_reset_and_sent_together(closing):
    make = functools.partial(Visitors, churn=0)
    envs = closing(mps.MultiprocessingVectorEnv([make] * 2, n_workers=2, batch_size=3))
    envs.reset(seed=[1, 2], options=[{"n": 0}, {"n": 1}])
    assert envs.get_attr("options") == ({"n": 0},) * 3 + ({"n": 1},) * 3
    assert envs.call("add", 2) == (2,) * 6  # once for each env
    envs.set_attr("level", 5)
    assert envs.envs[4].add(1) == 6 and envs.get_attr("level") == (5, 5, 5, 6, 6, 6)
    assert envs.call_each("add", np.array([1, 1, 1, 2, 3, 3])) == (6, 6, 6, 8, 11, 11)
    with pytest.raises(ValueError, match="'level' differs between rows 3 and 4"):
        envs.set_attr("level", [1, 1, 1, 2, 3, 3])
    envs.step(np.zeros(6, int))
    with pytest.raises(ValueError, match="reset_mask differs between rows 3 and 5"):
        envs.reset(options={"reset_mask": np.arange(6) == 5})
    observations, _ = envs.reset(options={"reset_mask": np.arange(6) >= 3})
    assert observations[:, 0].tolist() == [1, 1, 1, 0, 0, 0]
    envs.async_reset()
    steps = np.zeros(6)
    for _ in range(5):
        observations, *_, info = envs.recv()
        rows = info["env_id"]
        assert (observations[:, 0] == steps[rows]).all()
        assert not steps[rows[0]] or (observations[:, 1] == rows % 3).all()
        with pytest.raises(ValueError, match="all 3 rows of each env"):
            envs.send(rows[:2] % 3, rows[:2])
        envs.send(rows % 3, rows)
        steps[rows] += 1


@pytest.mark.parametrize(("space", "mode"), [("box", NEXT), ("nested", SAME), ("discrete", SAME)])
def test_vector_envs_give_what_one_of_all_their_envs_gives(closing, space, mode):
    make = functools.partial(Echo, SPACES[space])
    inner = functools.partial(SyncVectorEnv, [make] * 2, autoreset_mode=mode)
    ours = closing(mps.MultiprocessingVectorEnv([inner] * 3, autoreset_mode=mode, n_workers=2))
    theirs = SyncVectorEnv([make] * 6, autoreset_mode=mode)
    assert ours.action_space == theirs.action_space
    theirs.action_space.seed(0)
    for envs in ours, theirs:
        envs.set_attr("level", list(range(6)))
    for seed in 3, [9, 1, 4, 5, None, 2]:
        assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
        for _ in range(20):
            actions = theirs.action_space.sample()
            assert_same(ours.step(actions), theirs.step(actions))
    assert ours.call("add", 1) == theirs.call("add", 1)


def test_an_envs_own_vector_form(closing):
    make = functools.partial(gym.make_vec, "CartPole-v1", 4)
    ours, theirs = closing(mps.MultiprocessingVectorEnv([make] * 2, n_workers=1)), make()
    assert_same(ours.reset(seed=0)[0][4:], theirs.reset(seed=4)[0])
    for _ in range(30):
        step, expected = ours.step(np.ones(8, int)), theirs.step(np.ones(4, int))
        assert all((step[part][4:] == expected[part]).all() for part in range(4))


class Fewer(Visitors):
    possible_agents = ("c", "a")


@pytest.mark.parametrize(
    ("kind", "env_fns", "words"),
    [
        (mps.MultiprocessingVectorEnv, [games.tictactoe], "turn-based.*sampler"),
        (mps.MultiAgentVectorEnv, [games.ComeAndGo], "no possible_agents"),
        (mps.MultiAgentVectorEnv, [CodedEnv], "must return a PettingZoo parallel env"),
        (mps.MultiAgentVectorEnv, [Visitors, Fewer], r"env 1 has the agents \['c', 'a'\]"),
        (mps.MultiprocessingVectorEnv, [Visitors, CodedEnv], "env 1 has one agent"),
        (mps.MultiprocessingVectorEnv, [lambda: Visitors(True)], "'b' has.*MultiAgentVectorEnv"),
        (
            mps.MultiprocessingVectorEnv,
            [lambda: SyncVectorEnv([CodedEnv], autoreset_mode=SAME)],
            "same autoreset_mode",
        ),
    ],
)
def test_what_cannot_be_laid_out_is_refused(kind, env_fns, words):
    with pytest.raises(mps.SamplerError, match=words):
        kind(env_fns, n_workers=1)


@pytest.mark.parametrize("mode", MODES)
def test_a_death_truncates_every_sub_env_of_that_worker(closing, mode):
    inner = functools.partial(SyncVectorEnv, [lambda: CodedEnv(99, 99)] * 2, autoreset_mode=mode)
    envs = closing(mps.MultiprocessingVectorEnv([inner] * 2, autoreset_mode=mode, n_workers=2))
    envs.reset(seed=0)
    last = envs.step(np.zeros(4, int))[0]
    os.kill(envs.worker_pids[1], signal.SIGKILL)
    observations, rewards, terminated, truncated, info = envs.step(np.zeros(4, int))
    assert truncated.tolist() == info["worker_restarted"].tolist() == [False, False, True, True]
    assert rewards.tolist() == [2, 2, 0, 0] and not terminated.any()
    assert_same(np.stack((info["final_obs"] if mode is SAME else observations)[2:]), last[2:])
    if mode is NEXT:
        observations = envs.step(np.zeros(4, int))[0]
    assert not observations[2:, STEP].any() and len({*observations[:, TAG], *last[:, TAG]}) == 6


def test_without_autoreset_a_game_waits_for_its_reset(closing):
    env_fns = [functools.partial(Visitors, churn=0, length=length) for length in (1, 9)]
    envs = closing(mps.MultiAgentVectorEnv(env_fns, autoreset_mode="Disabled", n_workers=1))
    envs.reset()
    ended = envs.step(envs.action_space.sample())[3]["a"]
    with pytest.raises(AssertionError, match=r"envs \[0\] have ended"):
        envs.step(envs.action_space.sample())
    observations, _ = envs.reset(options={"reset_mask": ended})
    assert observations["a"][:, 0].tolist() == envs.state()[:, 0].tolist() == [0, 1]


def test_sub_envs_get_their_actions_uncast(closing):
    small = gym.spaces.Box(-9, 9, (1,), np.int8)
    space = gym.spaces.Dict(n=small, t=gym.spaces.Tuple([SPACES["box"], SPACES["discrete"]]))
    inner = functools.partial(SyncVectorEnv, [functools.partial(Echo, space)] * 2)
    ours, theirs = closing(mps.MultiprocessingVectorEnv([inner])), inner()
    assert_same(ours.reset(seed=0), theirs.reset(seed=0))
    actions = {"n": np.array([[300], [1]]), "t": (np.full((2, 2, 3), 0.1), np.array([1.0, 2.0]))}
    assert_same(ours.step(actions), theirs.step(actions))


@pytest.mark.slow
@pytest.mark.parametrize("concurrent", [False, True])
def test_a_games_step_and_its_reset_each_have_the_whole_timeout(closing, concurrent):
    class Slow(Visitors):
        def reset(self, **kwargs):
            time.sleep(1.2)
            return super().reset(**kwargs)

        def step(self, actions):
            time.sleep(1.2)
            return super().step(actions)

    options = {"autoreset_mode": SAME, "step_timeout": 2, "concurrent_envs": concurrent}
    envs = closing(mps.MultiprocessingVectorEnv([lambda: Slow(churn=0, length=1)], **options))
    envs.reset(seed=0)
    info = envs.step(np.zeros(3, int))[4]
    assert info["_final_obs"].any() and envs.restarts == 0
