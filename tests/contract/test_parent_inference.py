"""With inference="parent", the caller's own policy acts and the batch is the same."""

import copy
import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import weakref
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest

import mpsampler as mps
from mpsampler.ipc.waiting import ORDERED
from mpsampler.samplers.parent_inference import InferenceServer
from tests import games
from tests.contract.test_stream import FRAGMENTS, read, values_of
from tests.doubles import (
    EPISODE,
    STEP,
    TAG,
    CodedEnv,
    CodedPolicy,
    Sums,
    SwappableSums,
    WideEnv,
    check_coded,
    check_no_step_lost,
    check_sums,
    contents,
)
from tests.failures.helpers import wait_until


class Hashes:
    """Draws nothing, and acts on each row alone."""

    def __init__(self, value=0):
        self.value = value

    def set_param_values(self, params):
        self.value = int(params["value"])

    def get_actions(self, observations):
        actions = (observations[:, [TAG, EPISODE, STEP]].sum(1) + self.value).astype(int) % 1000
        return actions, {"value": np.full(len(actions), self.value), "chose": actions}


class OneAtATime(Hashes):
    get_actions = property()  # so hasattr denies it

    def get_action(self, observation):
        actions, infos = Hashes.get_actions(self, observation[None])
        return actions[0], {key: values[0] for key, values in infos.items()}


class Doubles(mps.FragmentWorker):
    def collect_episode(self):
        batch = super().collect_episode()
        batch.agent_infos["twice"] = 2 * batch.rewards
        return batch


def many_calls(sampler):
    return [
        sampler.obtain_samples(0, 30),
        sampler.obtain_samples(0, 1, {"value": 3}),
        sampler.submit(90, {"value": 4}).result(),
        sampler.obtain_exact_episodes(4),
        sampler.obtain_episodes(7, seed=1),
        sampler.obtain_episodes(1, reset_seeds=[5]),
        sampler.obtain_samples(0, 90, None, mps.SetTaskUpdate(WideEnv, 2)),
        sampler.obtain_samples(0, 12, None, mps.SetAttrUpdate(task=3)),
    ]


def check_same(make, make_local, policy, env=WideEnv, **kwargs):
    ours = many_calls(make(policy(), env, inference="parent", **kwargs))
    expected = many_calls(make_local(policy(), env, **kwargs))
    for batch, other in zip(ours, expected, strict=True):
        assert contents(batch) == contents(other)
    return ours


@pytest.mark.parametrize(
    ("policy", "kwargs"),
    [(Hashes, FRAGMENTS), (Hashes, {"n_envs": 3}), (SwappableSums, FRAGMENTS)],
    ids=["fragments", "whole", "recurrent"],
)
def test_same_bytes_as_in_the_workers(make_any, make_local, policy, kwargs):
    batches = check_same(make_any, make_local, policy, **kwargs)
    for batch in batches[:4]:
        check_coded(batch)
    if policy is SwappableSums:
        check_sums(batches)


@pytest.mark.parametrize("policy", [Hashes, OneAtATime, SwappableSums])
@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"n_envs": 4, "max_episode_length": 3},
        {"n_envs": 2, "env": lambda: WideEnv(shortest=5, longest=5)},
        {"n_envs": 3, "worker_class": Doubles, "n_workers": 3},
        {**FRAGMENTS, "worker_args": {"timesteps_per_call": 4}, "check_finite": True},
    ],
    ids=["one env", "cut", "constant length", "subclass", "multiples"],
)
def test_same_bytes_with_every_kind_of_worker(make_local, policy, kwargs):
    check_same(make_local, make_local, policy, **kwargs)


def test_state_that_cannot_be_swapped_works_with_one_worker(make_local):
    check_sums(check_same(make_local, make_local, Sums, n_workers=1, **FRAGMENTS))


def test_vector_env_in_the_worker(make_local):
    def env():
        return gym.vector.SyncVectorEnv([CodedEnv] * 3)

    ours, theirs = (
        make_local(SwappableSums(), env, worker_class=mps.FragmentWorker, inference=where)
        for where in ("parent", "workers")
    )
    for _ in range(3):
        assert contents(ours.obtain_samples(0, 40)) == contents(theirs.obtain_samples(0, 40))


def test_filter(make_local):
    def policy(observations):
        return (observations[:, STEP] > 0).astype(int)

    ours, theirs = (
        make_local(
            policy, CodedEnv, observation_filter=mps.MeanStdFilter(), inference=where, **FRAGMENTS
        )
        for where in ("parent", "workers")
    )
    for _ in range(3):
        assert contents(ours.obtain_samples(0, 60)) == contents(theirs.obtain_samples(0, 60))
    assert ours.observation_filter.count == 180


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


def test_the_callers_own_object_acts_and_its_errors_are_named(make_any):
    policy = CodedPolicy()
    policy.lock = threading.Lock()  # so it can be neither pickled nor copied
    sampler = make_any(policy, CodedEnv, inference="parent", quota="balanced", **FRAGMENTS)
    policy.value = 4
    batches = [sampler.obtain_samples(0, 60), sampler.obtain_samples(0, 60, {"value": 5})]
    assert list(map(values_of, batches)) == [(4, 0), (5, 1)] and policy.value == 5
    check_no_step_lost(batches)
    with pytest.raises(KeyError):
        sampler.obtain_samples(0, 6, {"typo": 6})
    policy.rng = None
    with pytest.raises(mps.WorkerError, match=r"in the policy.*AttributeError"):
        sampler.obtain_samples(0, 6)
    batch = sampler.obtain_samples(0, 60, CodedPolicy(7))
    check_coded(batch)
    assert values_of(batch) == (7, 2) and len(batch.rewards) >= 60 and sampler.restarts == 0


class Counted(SwappableSums):
    copies: ClassVar = weakref.WeakSet()

    def reset(self, do_resets):
        Counted.copies.add(self)
        super().reset(do_resets)


def test_background_batches_have_one_version_and_old_copies_are_freed(make_any):
    policy = Counted()
    sampler = make_any(policy, CodedEnv, inference="parent", **FRAGMENTS)
    futures = []
    for policy.value in range(3):
        futures.append(sampler.submit(30))
    batches = [future.result() for future in futures]
    assert [values_of(batch)[0] for batch in batches] == [0, 1, 2]
    with sampler.stream(30, {"value": 1}) as stream:
        streamed = []
        for version in range(2, 10):
            streamed.append(next(stream))
            stream.update({"value": version})
        while values_of(streamed[-1]) != (9, 9):
            streamed.append(next(stream))
        streamed += stream.drain()
    assert all(value == version for value, version in map(values_of, streamed))
    gc.collect()
    assert len(set(Counted.copies) - {policy}) <= 1
    batches += [*streamed, sampler.obtain_samples(0, 30)]
    check_no_step_lost(batches)
    check_sums(batches)
    Counted.copies.clear()


def test_background_copies_do_not_repeat_their_noise(make_processes):
    sampler = make_processes(CodedPolicy(), CodedEnv, inference="parent", n_workers=1, **FRAGMENTS)
    assert len({sampler.submit(30).result().actions.tobytes() for _ in range(3)}) == 3


def test_seeded_policy_repeats_and_survives_a_kill_and_pickling(make_processes):
    one, other = (
        make_processes(CodedPolicy(), WideEnv, inference="parent", **FRAGMENTS) for _ in range(2)
    )
    before = one.obtain_samples(0, 120, {"value": 2})
    assert contents(before) == contents(other.obtain_samples(0, 120, {"value": 2}))
    future = one.submit(600)
    os.kill(one.worker_pids[1], signal.SIGKILL)
    batches = [before, future.result(), one.obtain_samples(0, 60)]
    with pickle.loads(pickle.dumps(one)) as loaded:
        batches.append(loaded.obtain_samples(0, 60))
    for batch in batches:
        check_coded(batch)
        assert values_of(batch) == (2, 1)
    check_no_step_lost(batches)
    assert one.restarts == 1


def test_one_half_steps_while_the_other_waits_for_its_actions(make_processes, tmp_path):
    class Marks(CodedEnv):
        def step(self, action):
            (tmp_path / "stepped").touch()
            return super().step(action)

    def policy(observations):
        sizes.append(len(observations))
        if len(sizes) == 2:  # the first call for the second half
            wait_until((tmp_path / "stepped").exists)
        return np.zeros(len(observations), int)

    sizes = []
    sampler = make_processes(
        policy, Marks, inference="parent", n_envs=4, worker_class=mps.FragmentWorker
    )
    check_coded(sampler.obtain_samples(0, 24))
    assert sizes == [4] * 6  # two envs of each worker at a time


def test_module_acts_on_its_own_device_and_workers_never_import_torch(make_processes):
    import torch

    class OnMeta(torch.nn.Module):
        """Its weights are on a device whose tensors cannot be mixed with the CPU's."""

        def __init__(self):
            super().__init__()
            self.layer, self.devices = torch.nn.Linear(5, 1, device="meta"), set()

        def forward(self, observations):
            self.devices.add(observations.device.type)
            return torch.full((len(self.layer(observations)),), 7)

    module = OnMeta()
    sampler = make_processes(module, CodedEnv, inference="parent", **FRAGMENTS)
    batch = sampler.obtain_samples(0, 30)
    check_coded(batch)
    assert set(batch.actions) == {7} and module.devices == {"meta"}
    with sampler.stream(6) as stream:
        assert all(set(batch.actions) == {7} for batch in read(stream, 3))
    assert sampler.call(lambda env: "torch" in sys.modules) == [False] * 6


class OwnWorker(mps.Worker):
    def update_agent(self, update):
        pass

    def update_env(self, update):
        pass


class SumsOneAtATime(SwappableSums):
    get_actions = property()  # so hasattr denies it

    def get_action(self, observation):
        return 0, {}


def test_what_cannot_work_is_refused_by_name(make_local, make_processes):
    def parent(agents, env=CodedEnv, **kwargs):
        return make_local(agents, env, inference="parent", **kwargs)

    with pytest.raises(ValueError, match="inference"):
        make_local(Hashes(), CodedEnv, inference="gpu")
    with pytest.raises(TypeError, match="not a list"):
        parent([Hashes(), Hashes()])
    with pytest.raises(TypeError, match="not a list"):
        parent(Hashes()).obtain_samples(0, 5, [{"value": 1}, {"value": 2}])
    with pytest.raises(TypeError, match="get_row_states and set_row_states"):
        parent(Sums())
    with pytest.raises(TypeError, match="built-in worker"):
        parent(Hashes(), worker_class=OwnWorker)
    with pytest.raises(ValueError, match="has no agent"):
        parent(None).obtain_samples(0, 5)
    with pytest.raises(mps.WorkerError, match="needs get_actions"):
        parent(SumsOneAtATime(), n_envs=2).obtain_exact_episodes(2)
    with pytest.raises(mps.WorkerError, match="copied for each agent"):
        parent(Sums(), games.tictactoe, n_workers=1).obtain_samples(0, 5)

    # A copy would lack the state of the episodes that are running.
    policy = Sums()
    sampler = make_processes(policy, CodedEnv, inference="parent", n_workers=1, **FRAGMENTS)
    first = sampler.obtain_samples(0, 6)
    for background in sampler.submit, sampler.stream:
        with pytest.raises(TypeError, match="submit and stream act with copies"):
            background(6, {"value": 1})
    check_sums([first, sampler.obtain_samples(0, 6)])
    assert policy.value == 0


def _in_parent(policy):
    return mps.MultiprocessingSampler(
        policy, "Pendulum-v1", n_workers=1, worker_class=mps.FragmentWorker, inference="parent"
    )


WEIGHTS = np.zeros(1)


def reads_weights(observations):
    return np.full((len(observations), 1), WEIGHTS[0])


class HoldsAFunction:
    def __init__(self, weights):
        self.act = lambda n: np.full((n, 1), weights[0])

    def get_actions(self, observations):
        return self.act(len(observations)), {}


@pytest.mark.parametrize("policy", [reads_weights, HoldsAFunction(WEIGHTS)])
def test_a_function_in_the_background_acts_with_the_weights_of_its_request(policy):
    with _in_parent(policy) as sampler:
        futures = []
        for WEIGHTS[0] in 0.25, 0.5, 1.0:
            futures.append(sampler.submit(100))
        WEIGHTS[0] = 0.0
        assert [set(future.result().actions[:, 0]) for future in futures] == [{0.25}, {0.5}, {1.0}]


def test_a_function_that_cannot_be_copied_is_refused_in_the_background():
    lock = threading.Lock()
    with _in_parent(lambda rows: lock and 0 * rows[..., :1]) as sampler:
        with pytest.raises(TypeError, match=r"lock.*Use obtain_samples"):
            sampler.submit(8)
        assert len(sampler.obtain_samples(0, 8).rewards) == 8


def test_a_seed_repeats_and_the_callers_generators_are_left_alone(make_any):
    class Noisy(CodedPolicy):
        def get_actions(self, observations):
            return np.random.randint(9, size=len(observations)) + self.rng.integers(9), {}

    def run():
        sampler = make_any(policy, CodedEnv, inference="parent", **FRAGMENTS)
        batches = [sampler.obtain_samples(0, 60), sampler.obtain_episodes(9, seed=7)]
        batches += [sampler.obtain_samples(0, 60), sampler.obtain_episodes(9, seed=7)]
        return [batch.actions.tolist() for batch in batches]

    policy = Noisy()
    before = pickle.dumps((np.random.get_state(), policy.rng.bit_generator.state))
    first, episodes, second, again = actions = run()
    assert episodes == again and first != second and run() == actions
    assert pickle.dumps((np.random.get_state(), policy.rng.bit_generator.state)) == before


def test_a_rejected_update_and_the_policys_own_weights_change_nothing(make_local):
    import torch

    def network(outputs):
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, outputs))

    net = network(1)
    before = copy.deepcopy(net.state_dict())
    sampler = make_local(net, "Pendulum-v1", inference="parent", max_episode_length=3)
    loss = net(torch.ones(3)).sum()
    sampler.obtain_samples(0, 3, net.state_dict())
    loss.backward()
    with pytest.raises(RuntimeError, match="size mismatch"):
        sampler.obtain_samples(0, 3, network(2).state_dict())
    with pytest.raises(mps.WorkerError, match="ZeroDivisionError"):
        sampler.obtain_samples(0, 3, network(1).state_dict(), lambda: 1 / 0)
    assert all(torch.equal(net.state_dict()[name], before[name]) for name in before)
    assert sampler.agent_version == 1


@pytest.mark.parametrize("keeps_from", [0, 7])
def test_observations_that_the_policy_keeps_never_change(make_processes, keeps_from):
    def policy(observations):
        if (calls := next(counter)) >= keeps_from:
            kept.append((observations[:, :9], observations[:, :9].copy()))
        return np.full(len(observations), calls % 5)

    kept, counter = [], itertools.count()
    sampler = make_processes(policy, WideEnv, inference="parent", **FRAGMENTS)
    batches = [sampler.obtain_samples(0, 60) for _ in range(3)]
    check_no_step_lost(batches)
    assert len(kept) == 60 - keeps_from and all((view == own).all() for view, own in kept)


def test_ticks_take_no_messages_and_infos_may_change_their_form(make_processes, make_local):
    class Fickle(Hashes):
        def get_actions(self, observations):
            actions, infos = super().get_actions(observations)
            if self.value:
                step = observations[:, STEP]
                infos |= {"step": step} if step.max() % 3 else {"step": step.astype(object)}
                infos |= {"even": step} if step.max() % 2 else {}
            return actions, infos

    sampler = make_processes(Fickle(), CodedEnv, inference="parent", **FRAGMENTS)
    for _ in range(2):
        sampler.obtain_samples(0, 600)
    assert sampler.stats.messages == (4 if ORDERED else 808)
    batch = sampler.obtain_samples(0, 600, {"value": 1})
    check_coded(batch)
    steps, infos = batch.observations[:, STEP], batch.agent_infos
    assert infos["step"].tolist() == steps.tolist() and (infos["chose"] == batch.actions).all()
    assert (infos["even"] == steps * infos["_even"]).all() and 0 < infos["_even"].mean() < 1


def test_row_states_take_no_messages_and_may_change_their_form(make_processes, make_local):
    class Fickle(SwappableSums):
        def get_row_states(self):
            state = self.state.astype(object) if self.value == 2 else self.state
            return {"state": state} | ({"twice": 2 * state} if self.value == 1 else {})

        def set_row_states(self, states):
            self.state = np.array(states["state"].tolist(), float)

    def calls(make):
        env = lambda: CodedEnv(9, 30)  # noqa: E731
        sampler = make(Fickle(), env, n_workers=4, inference="parent", **FRAGMENTS)
        return [sampler.obtain_samples(0, 600, {"value": value}) for value in (0, 1, 1, 2, 0, 0)]

    # Episodes end at different ticks, so at some only a part of a group has a step to observe.
    ours, by_letter = calls(make_processes), calls(make_local)
    assert list(map(contents, ours)) == list(map(contents, by_letter))
    check_sums(ours)

    def messages(ticks):
        sampler.obtain_samples(0, 6 * ticks)
        return sampler.stats.messages

    sampler = make_processes(Fickle(), lambda: CodedEnv(999, 999), inference="parent", **FRAGMENTS)
    assert messages(5) > 0 and messages(100) - messages(10) == (0 if ORDERED else 4 * 90)


def test_policy_with_row_states_that_acts_for_one_env_at_a_time(make_processes, make_local):
    class Single(SumsOneAtATime):
        def get_action(self, observation):
            actions, infos = Sums.get_actions(self, observation[None])
            return actions[0], {key: values[0] for key, values in infos.items()}

    options = {"n_workers": 4, "n_envs": 1, "worker_class": mps.FragmentWorker}
    ours = make_processes(Single(), CodedEnv, inference="parent", **options).obtain_samples(0, 120)
    expected = make_local(Single(), CodedEnv, **options).obtain_samples(0, 120)
    assert contents(ours) == contents(expected)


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


def test_a_module_that_keeps_its_last_output_acts_in_the_background():
    import torch  # workers import this module, and some must stay without it

    module = torch.nn.Linear(3, 1)
    module.last = module(torch.ones(1, 3))
    with _in_parent(module) as sampler:
        batch = sampler.submit(8).result()
    expected = module(torch.tensor(batch.observations)).detach()
    np.testing.assert_allclose(batch.actions, expected, atol=1e-6)


def test_a_refused_background_request_leaves_the_weights(make_processes):
    class Reports(Hashes):
        def get_param_values(self):
            return {"value": self.value}

    sampler = make_processes(Reports(1), CodedEnv, inference="parent", **FRAGMENTS)
    for background in sampler.stream, sampler.submit:
        with pytest.raises(ValueError, match="max_batch_bytes"):
            background(10**13, {"value": 2})
        assert values_of(sampler.obtain_samples(0, 6)) == (1, 0)


def test_a_local_stream_repeats(make_local):
    def actions():
        policy = lambda rows: np.random.randint(99, size=len(rows))  # noqa: E731
        sampler = make_local(policy, CodedEnv, inference="parent", **FRAGMENTS)
        with sampler.stream(6) as stream:
            return [batch.actions.tolist() for batch in read(stream, 4)]

    assert actions() == actions()


class ReadsAGlobal:
    def get_actions(self, observations):
        return MODELS[0](MODELS[0].weight.new_tensor(observations)), {}


MODELS = []


def test_a_model_that_a_copy_would_share_is_refused_in_the_background():
    import torch

    MODELS.append(torch.nn.Linear(3, 1))
    try:
        with _in_parent(ReadsAGlobal()) as sampler, pytest.raises(TypeError, match="global var"):
            sampler.submit(8)
    finally:
        MODELS.clear()


def test_a_call_that_ends_before_the_first_reset_leaves_the_rows_to_be_made(make_processes):
    class FailsOnce(SwappableSums):
        def reset(self, do_resets):
            if errors:
                raise errors.pop()
            super().reset(do_resets)

    errors = [RuntimeError("out of memory")]
    options = {"inference": "parent", "concurrent_envs": True, **FRAGMENTS}
    sampler = make_processes(FailsOnce(), CodedEnv, **options)
    with pytest.raises(mps.WorkerError, match="out of memory"):
        sampler.obtain_samples(0, 30)
    check_sums([sampler.obtain_samples(0, 30) for _ in range(2)])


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


def test_a_skipped_episode_does_not_cost_the_other_half_its_tables(make_processes, tmp_path):
    class Fails(CodedEnv):
        def reset(self, *, seed=None, options=None):
            self.fails = seed == 13
            return super().reset(seed=seed)

        def step(self, action):
            if self.fails:
                wait_until((tmp_path / "2").exists)  # the other half's first answer is under way
                raise RuntimeError
            return super().step(action)

    def policy(observations):
        (tmp_path / str(next(calls))).touch()
        return observations[:, STEP].astype(int) + 7

    calls = itertools.count(1)
    sampler = make_processes(policy, Fails, inference="parent", n_workers=1, n_envs=2)
    for seeds in [13, 1], [2, 3]:
        batch = sampler.obtain_episodes(2, reset_seeds=seeds, errors="skip")
        assert len(batch.failures) == seeds.count(13)
        assert (batch.actions == batch.observations[:, STEP] + 7).all()


class Scrambles:
    """For one env in each worker. Its state has another form once it has acted or observed."""

    def __init__(self, change):
        self.change = change

    def reset(self, do_resets):
        self.states = {"h": np.zeros((1, 1), float if self.change == "dtype" else int)}

    def observe(self, actions, rewards):
        if self.change == "observe":
            self.states["extra"] = actions

    def get_actions(self, observations):
        h = self.states["h"].astype(int) * 6364136223846793005 + 1442695040888963407
        actions = (h.sum(1) + self.states.get("extra", 0)) % 1000
        self.states = {"h": np.c_[h, actions] if self.change == "shape" else h}
        if self.change == "keys":
            self.states["extra"] = actions
        return actions, {}

    def get_row_states(self):
        return self.states

    def set_row_states(self, states):
        self.states = dict(states)


@pytest.mark.parametrize("change", ["dtype", "shape", "keys", "observe"])
def test_workers_whose_states_differ_in_form_keep_their_own(make_processes, make_local, change):
    def calls(make, **kwargs):
        options = {"n_workers": 4, "n_envs": 1, "worker_class": mps.FragmentWorker}
        sampler = make(Scrambles(change), CodedEnv, **options, **kwargs)
        return [contents(sampler.obtain_samples(0, 100)) for _ in range(2)]

    assert calls(make_processes, inference="parent") == calls(make_local)


def test_a_calls_last_step_is_observed_under_its_own_parameters(make_local):
    class Weighs(Sums):
        def observe(self, actions, rewards):
            super().observe(actions, rewards + self.value)

    check_same(make_local, make_local, Weighs, n_workers=1, **FRAGMENTS)


def test_row_states_without_reset_or_observe_keep_their_rows(make_local):
    class Counts(Hashes):
        count = np.zeros(3, int)

        def get_actions(self, observations):
            self.count = np.where(observations[:, STEP] == 0, 0, self.count + 1)
            return self.count, {}

        def get_row_states(self):
            return {"count": self.count}

    class Swaps(Counts):
        def set_row_states(self, states):
            self.count = states["count"]

    for policy, n_workers in (Counts, 1), (Swaps, 2):
        check_same(make_local, make_local, policy, n_workers=n_workers, n_envs=3)
    with pytest.raises(TypeError, match="get_row_states and set_row_states"):
        make_local(Counts(), CodedEnv, inference="parent")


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


@pytest.mark.parametrize("options", [{"n_envs": 1}, FRAGMENTS, {"n_envs": 4}])
def test_infos_of_single_actions_may_come_and_go(make_processes, options):
    class Sparse:
        def get_action(self, observation):
            step = int(observation[STEP])
            infos = {"sparse": 1.5} if step != 2 else {}
            return 0, infos | {"mixed": [1, 2.5, "text"][step % 3]} if step else {}

    batch = make_processes(Sparse(), CodedEnv, inference="parent", **options).obtain_samples(0, 120)
    steps, infos = batch.observations[:, STEP], batch.agent_infos
    assert infos.keys() == {"sparse", "_sparse", "mixed", "_mixed"}
    assert list(infos["_sparse"]) == [step not in (0, 2) for step in steps]
    assert list(infos["mixed"]) == [[1, 2.5, "text"][int(s) % 3] if s else None for s in steps]
