"""Episodes as tasks: parameters for each, handed to whoever is free, and failures of their own."""

import os
import pickle
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import mpsampler as mps
from tests.contract.test_custom_workers import HandWritten
from tests.doubles import CodedEnv, CodedPolicy, Sums, check_coded, check_sums, contents
from tests.failures.helpers import MISHAPS, wait_until

SEEN = spaces.Box(-np.inf, np.inf, (2,), np.float64)
CHOSEN = spaces.Box(-np.inf, np.inf, (1,), np.float64)


def obey(mishap):
    if mishap == "raise":
        raise RuntimeError("the simulator gave up")
    if mishap is not None:
        MISHAPS[mishap]()


class Level(gym.Env):
    """Observes (seed, step) for ``1 + seed % 5`` steps. Its options may order a mishap."""

    observation_space, action_space = SEEN, CHOSEN
    width = 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = int(self.np_random.integers(1000)) if seed is None else seed
        self.options, self.t = options or {}, 0
        obey(self.options.get("reset"))
        return np.resize([float(self.level), 0], self.width), {}

    def step(self, action):
        self.t += 1
        done = self.t == 1 + self.level % 5
        obey(self.options.get("step") if done else None)
        return np.resize([float(self.level), self.t], self.width), action[0], done, False, {}


class WideLevel(Level):
    """Its steps are too large to go with a reply."""

    width = 1 << 16
    observation_space = spaces.Box(-np.inf, np.inf, (width,), np.float64)


class Duel(pettingzoo.ParallelEnv):
    """Two agents on one ``Level``."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOSEN

    def reset(self, seed=None, options=None):
        self.agents, self.level = ["a", "b"], Level()
        return dict.fromkeys("ab", self.level.reset(seed=seed, options=options)[0]), {}

    def step(self, actions):
        seen, _, done, _, _ = self.level.step(actions["a"])
        rewards = {agent: action[0] for agent, action in actions.items()}
        self.agents = [] if done else self.agents
        return dict.fromkeys("ab", seen), rewards, dict.fromkeys("ab", done), {}, {}


class Line:
    """Acts with ``slope * step + offset``, and with noise from its own and numpy's generator."""

    def __init__(self, noise=0.0):
        self.weights, self.noise = {"slope": 1.0, "offset": 0.0}, noise
        self.rng = np.random.default_rng(0)

    def set_param_values(self, params):
        for name, value in params.items():
            self.weights[name] = float(value)

    def get_actions(self, observations):
        shape = len(observations), 1
        noise = self.noise * (self.rng.random(shape) + np.random.random(shape))
        return self.weights["slope"] * observations[:, 1:2] + self.weights["offset"] + noise, {}


def agent_for(env):
    return mps.PolicyMap({"a": Line(), "b": Line()}) if env is Duel else Line()


def line(level, slope=1.0, offset=0.0):
    return [slope * t + offset for t in range(1 + level % 5)]


def rewards(batch):
    return [own.tolist() for own in batch.rewards_list]


def without_places(batch):
    return {key: own for key, own in contents(batch).items() if key != "worker_ids"}


def test_each_episode_has_its_parameters_on_top_of_the_samplers(make_sampler):
    sampler = make_sampler(Line(), Level)
    same = {"slope": 7}
    given = [{"slope": 2}, {"offset": 3}, None, same, same, same, same, {"slope": 0, "offset": 1}]
    given += [{"slope": 5}, Line(), {"slope": 6}]
    seeds = range(3, 3 + len(given))
    for update in {"offset": 10}, None:
        batch = sampler.obtain_episodes(len(given), update, reset_seeds=seeds, parameters=given)
        assert rewards(batch) == [
            line(seed) if isinstance(own, Line) else line(seed, **{"offset": 10, **(own or {})})
            for seed, own in zip(seeds, given, strict=True)
        ]
        assert batch.episode_indices.tolist() == list(range(len(given))) and batch.failures == {}
    after = sampler.obtain_samples(0, 40, {"slope": 3})
    assert set(after.worker_ids) == {0, 1} and sampler.agent_version == 2
    assert (after.rewards == 3 * after.observations[:, 1] + 10).all()


def test_a_task_gives_the_same_bytes_in_any_layout_and_so_do_later_calls(make_any, make_local):
    def run(sampler):
        given = [{"slope": k} if k % 4 else {"offset": k} for k in range(13)]
        batch = sampler.obtain_episodes(13, seed=4, parameters=given)
        return batch, sampler.obtain_samples(0, 30, Line(2.0))

    ours, later = run(make_any(Line(1.0), Level, n_envs=3))
    assert without_places(ours) == without_places(run(make_local(Line(1.0), Level))[0])
    assert rewards(ours) == rewards(run(make_local(Line(1.0), Level, n_workers=1, seed=8))[0])
    assert contents(later) == contents(run(make_local(Line(1.0), Level, n_envs=3))[1])
    assert set(later.episode_ids).isdisjoint(ours.episode_ids)
    assert len({own[0] % 1 for own in rewards(ours)}) == 13


class Waits(Level):
    """Level 0 ends only when nine others have."""

    def step(self, action):
        if self.level == 0:
            wait_until(lambda: len(list(Path(self.options["folder"]).glob("ended-*"))) == 9)
        elif self.t == self.level % 5:
            Path(self.options["folder"], f"ended-{self.level}").touch()
        return super().step(action)


@pytest.mark.parametrize("sampler_class", ["MultiprocessingSampler", "RaySampler"], indirect=True)
@pytest.mark.parametrize("how", ["parameters", "balanced"])
def test_a_long_episode_holds_up_no_other(make_any, tmp_path, how):
    sampler = make_any(Line(), Waits, quota="balanced" if how == "balanced" else "fixed")
    given = [{"slope": 1} for _ in range(10)] if how == "parameters" else None
    batch = sampler.obtain_episodes(
        10, reset_seeds=range(10), reset_options={"folder": str(tmp_path)}, parameters=given
    )
    assert batch.worker_ids.tolist() == [0] + [1] * 9
    assert rewards(batch) == [line(level) for level in range(10)]


def test_envs_that_differ_take_the_episodes_in_turn(make_processes):
    tasks = [[mps.SetTaskUpdate(CodedEnv, 2 * w + env) for env in range(2)] for w in range(2)]
    sampler = make_processes(CodedPolicy(), tasks, n_envs=2)
    batch = sampler.obtain_episodes(9, parameters=[{"value": k} for k in range(9)])
    assert batch.episode_infos_by_episode["task"].tolist() == [k % 4 for k in range(9)]
    assert (batch.agent_infos["value"] == np.repeat(range(9), batch.lengths)).all()


def test_recurrent_policy_follows_episodes_of_any_job(make_local):
    sampler, same = make_local(Sums(), CodedEnv, n_envs=3), {"value": 9}
    batch = sampler.obtain_episodes(6, parameters=[{"value": 1}, *[same] * 4, {"value": 2}])
    assert batch.env_ids.tolist() == [0, 0, 1, 2, 0, 0]
    check_sums([batch, sampler.obtain_samples(0, 50)])


def test_games_take_parameters_by_policy(make_any):
    sampler = make_any(agent_for(Duel), Duel, n_envs=2)
    given = [{"ab"[k % 2]: {"slope": k}} for k in range(7)]
    batch = sampler.obtain_episodes(7, reset_seeds=range(7), parameters=given)
    assert rewards(batch["a"]) == [line(k, 1 if k % 2 else k) for k in range(7)]
    assert rewards(batch["b"]) == [line(k, k if k % 2 else 1) for k in range(7)]
    assert batch["a"].episode_ids.tolist() == batch.episode_ids.tolist()


@pytest.mark.parametrize(
    ("env", "worker_class"),
    [(Level, HandWritten), (lambda: gym.vector.SyncVectorEnv([Level] * 2), mps.VecWorker)],
    ids=["own worker", "vector env"],
)
def test_other_workers_take_parameters(make_local, env, worker_class):
    sampler = make_local(Line(), env, worker_class=worker_class)
    batch = sampler.obtain_episodes(5, parameters=[{"offset": k} for k in range(5)])
    assert rewards(batch) == [line(n - 1, offset=k) for k, n in enumerate(batch.lengths)]
    assert [own[0] for own in rewards(sampler.obtain_exact_episodes(2))] == [0] * 4


def test_filter_learns_only_if_asked(make_local):
    sampler = make_local(Line(), Level, observation_filter=mps.MeanStdFilter())
    sampler.obtain_episodes(4, parameters=[{"slope": 2}, None] * 2)
    assert sampler.observation_filter.count == 0
    batch = sampler.obtain_episodes(4, parameters=[{"slope": 2}, None] * 2, update_filter=True)
    assert sampler.observation_filter.count == len(batch.rewards)


def test_bad_parameters_are_named_and_leave_nothing_behind(make_local):
    sampler, good = make_local(Line(), Level), {"slope": 5}
    for given, error, match in (
        ([good], ValueError, "parameters has 1 items, but there are 3 episodes"),
        (good, TypeError, "parameters must be a list with one item for each episode"),
        ([good, good, [1, 2]], TypeError, r"parameters\[2\] is a list"),
        ([good, good, 0.5], TypeError, r"(?s)not 0\.5.*parameters\[2\]"),
        ([good, good, {"slope": 9, "offset": "x"}], mps.WorkerError, r"(?s)'x'.*index 2 "),
    ):
        with pytest.raises(error, match=match):
            sampler.obtain_episodes(3, parameters=given)
        assert rewards(sampler.obtain_episodes(2, reset_seeds=[4, 4])) == [line(4)] * 2
    with pytest.raises(ValueError, match="errors"):
        sampler.obtain_episodes(3, errors="ignore")
    with pytest.raises(ValueError, match='Use inference="workers"'):
        make_local(Line(), Level, inference="parent").obtain_episodes(1, parameters=[good])
    game = make_local(agent_for(Duel), Duel)
    with pytest.raises(ValueError, match=r"(?s)'c'.*parameters\[0\]"):
        game.obtain_episodes(1, parameters=[{"c": good}])


def test_worker_that_dies_plays_its_task_again(make_processes, tmp_path):
    class DiesOnce(Level):
        def step(self, action):
            if self.level == 3 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return super().step(action)

    sampler = make_processes(Line(), DiesOnce)
    given = [{"slope": k} for k in range(6)]
    batch = sampler.obtain_episodes(6, {"offset": 1}, reset_seeds=range(6), parameters=given)
    assert rewards(batch) == [line(k, k, 1) for k in range(6)] and sampler.restarts == 1


def skipping(sampler, mishaps, n=10, **kwargs):
    options = [mishaps.get(index) for index in range(n)]
    batch = sampler.obtain_episodes(
        n, reset_seeds=range(n), reset_options=options, errors="skip", **kwargs
    )
    kept = [index for index in range(n) if index not in mishaps]
    assert list(batch.failures) == sorted(mishaps) and batch.episode_indices.tolist() == kept
    for part in batch.values() if isinstance(batch, mps.MultiAgentBatch) else [batch]:
        assert [own[0, 0] for own in part.observations_list] == kept
        assert rewards(part) == [line(index) for index in kept]
        assert part.episode_ids.tolist() == sorted(set(batch.episode_ids))
    return batch


LAYOUTS = {
    "one env": (Level, {}),
    "three": (Level, {"n_envs": 3}),
    "balanced": (WideLevel, {"n_envs": 3, "quota": "balanced"}),
    "parent": (Level, {"n_envs": 3, "inference": "parent"}),
    "games": (Duel, {"n_envs": 3}),
    "concurrent": (Level, {"n_envs": 3, "concurrent_envs": True}),
}


@pytest.mark.parametrize(("env", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_episodes_that_raise_are_left_out(make_any, env, options):
    sampler = make_any(agent_for(env), env, **options)
    mishaps = {0: {"step": "raise"}, 4: {"reset": "raise"}, 7: {"step": "raise"}}
    batch = skipping(sampler, mishaps)
    assert all(isinstance(error, mps.WorkerError) for error in batch.failures.values())
    assert "in reset: RuntimeError: the simulator gave up" in str(batch.failures[4])
    assert sampler.restarts == 0 and sampler.total_env_steps == batch.lengths.sum()
    copy = pickle.loads(pickle.dumps(batch))
    assert list(map(str, copy.failures.values())) == list(map(str, batch.failures.values()))
    assert len(skipping(sampler, {0: mishaps[0], 1: mishaps[4]}, 2).lengths) == 0
    with pytest.raises(mps.WorkerError, match="gave up"):
        sampler.obtain_episodes(2, reset_options=[None, mishaps[0]])


@pytest.mark.parametrize("sampler_class", ["MultiprocessingSampler", "RaySampler"], indirect=True)
@pytest.mark.parametrize(("env", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_episodes_that_kill_their_worker_are_left_out(make_any, env, options):
    sampler = make_any(agent_for(env), env, max_restarts=0, **options)
    batch = skipping(sampler, {2: {"step": "kill"}, 3: {"reset": "exit"}})
    assert re.search("SIGKILL|Ray actor", str(batch.failures[2]))
    assert re.search("code 7|Ray actor", str(batch.failures[3]))
    skipping(sampler, {})


@pytest.mark.slow
@pytest.mark.parametrize("sampler_class", ["MultiprocessingSampler", "RaySampler"], indirect=True)
@pytest.mark.parametrize(
    "options",
    [{}, {"n_envs": 3, "inference": "parent"}, {"n_envs": 3, "concurrent_envs": True}],
    ids=["one", "parent", "concurrent"],
)
def test_episode_that_hangs_is_left_out(make_any, options):
    sampler = make_any(Line(), Level, step_timeout=2, **options)
    assert "step_timeout" in str(skipping(sampler, {6: {"step": "sleep"}}).failures[6])


@pytest.mark.parametrize("env", [Level, WideLevel, Duel])
def test_concurrent_envs_take_parameters_and_skip(make_any, env):
    sampler = make_any(Line(), env, n_envs=3, concurrent_envs=True)
    slopes = [1, 2, 2, 2, 2, 3, 3, 4]
    sets = {slope: {"slope": slope} for slope in slopes}
    options = [{"step": "raise"} if index in (2, 7) else None for index in range(8)]
    given = [sets[slope] for slope in slopes]
    batch = sampler.obtain_episodes(
        8, reset_seeds=range(8), reset_options=options, parameters=given, errors="skip"
    )
    assert batch.episode_indices.tolist() == [0, 1, 3, 4, 5, 6]
    own, players = (batch["default"], 2) if env is Duel else (batch, 1)
    assert rewards(own) == [line(k, slopes[k]) for k in batch.episode_indices.repeat(players)]


def test_a_league_tries_out_policies_that_it_does_not_keep(make_any):
    def newest_against_a(agent_ids, policy_ids, rng):
        return {"a": "a", "b": list(policy_ids)[-1]}

    def steep(slope):
        policy = Line()
        policy.weights["slope"] = slope
        return policy

    agents = mps.PolicyMap({"a": Line(), "b": steep(2)}, matchmaker=newest_against_a)
    sampler = make_any(agents, Duel, n_envs=2)
    given = [{"c": steep(3)}, {"b": {"slope": 4}}, {"b": steep(5)}, {"b": {"offset": 1}}] * 2
    options = [None] * 7 + [{"step": "raise"}]
    batch = sampler.obtain_episodes(
        8, reset_seeds=[2] * 8, reset_options=options, parameters=given, errors="skip"
    )
    expected = [("c", 9), ("b", 12), ("b", 15), ("b", 9)] * 2
    assert [game["b"] for game in batch.results()] == expected[:7] and list(batch.failures) == [7]
    after = sampler.obtain_episodes(2, reset_seeds=[2, 2])
    assert [game["b"] for game in after.results()] == [("b", 6)] * 2


def test_a_policy_that_fails_on_one_episode_costs_only_that(make_local):
    class Picky(Line):
        def get_actions(self, observations):
            assert 7 not in observations[:, 0]
            return super().get_actions(observations)

    skipping(make_local(Picky(), Level, n_envs=4), {7: None})
    given = [{"slope": 1}] * 3 + [{"slope": 9, "offset": "x"}, {"offset": 0}]
    skipping(make_local(Line(), Level, n_workers=1), {3: None}, 5, parameters=given)


def test_no_episode_is_blamed_for_a_bad_update_or_an_earlier_death(make_processes):
    sampler = make_processes(Line(), Level)
    with pytest.raises(mps.WorkerError, match="undone"):
        sampler.obtain_episodes(4, {"slope": "x"}, errors="skip")
    os.kill(sampler.worker_pids[0], 9)
    skipping(sampler, {})
    assert sampler.restarts == 1


def test_skipping_keeps_each_episode_in_its_env(make_local):
    plain, careful = (
        make_local(Sums(), CodedEnv, n_envs=3).obtain_episodes(14, errors=errors)
        for errors in ("raise", "skip")
    )
    check_coded(careful, whole=True)
    assert contents(plain) == contents(careful)


def test_many_small_jobs_cannot_pass_max_batch_bytes(make_local):
    sampler = make_local(CodedPolicy(), lambda: CodedEnv(99, 99), max_batch_bytes=100_000)
    with pytest.raises(mps.SamplerError, match="max_batch_bytes"):
        sampler.obtain_episodes(50, errors="skip")
    assert len(sampler.obtain_episodes(2).lengths) == 2
