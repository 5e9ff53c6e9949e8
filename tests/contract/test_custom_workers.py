"""Users' own worker classes, and subclasses of ours."""

import gymnasium as gym
import numpy as np
import pytest

import mpsampler as mps
from tests.doubles import CodedEnv, CodedPolicy, check_coded, check_no_step_lost, contents


class HandWritten:
    """Inherits nothing, and resets its env without a seed."""

    def __init__(self, *, seed, max_episode_length, worker_number, bonus=0, episodes=1):
        self.bonus, self.episodes = bonus, episodes

    def update_agent(self, update):
        if isinstance(update, dict):
            self.agent.set_param_values(update)
        else:
            self.agent = update

    def update_env(self, env):
        self.env = env

    def rollout(self):
        spec = mps.EnvSpec(self.env.observation_space, self.env.action_space)
        return mps.EpisodeBatch.from_list(spec, [self.episode() for _ in range(self.episodes)])

    def episode(self):
        path = {"observations": [self.env.reset()[0]], "actions": [], "rewards": [], "dones": []}
        while not any(path["dones"]):
            action = self.agent.get_actions(path["observations"][-1][None])[0][0]
            observation, reward, terminated, truncated, _ = self.env.step(action)
            path["observations"].append(observation)
            path["actions"].append(action)
            path["rewards"].append(reward + self.bonus)
            path["dones"].append(terminated or truncated)
        return path

    def shutdown(self):
        pass


def test_any_class_with_the_interface_is_hosted(make_any, make_local):
    env = gym.make("CartPole-v1")
    policy = mps.MLPPolicy(env.observation_space, env.action_space)
    kwargs = {"worker_class": HandWritten, "worker_args": {"bonus": 10}}
    sampler = make_any(policy, "CartPole-v1", **kwargs)
    batch = sampler.obtain_samples(0, 200, policy.get_param_values())
    assert len(batch.rewards) >= 200 and set(batch.rewards) == {11}
    assert set(batch.worker_ids) == {0, 1} and set(batch.policy_versions) == {1}
    assert len(set(batch.episode_ids)) == len(batch.lengths)
    assert len({tuple(entry.observations[0]) for entry in batch.split()}) == len(batch.lengths)
    local = make_local(policy, "CartPole-v1", **kwargs)
    assert contents(local.obtain_samples(0, 200, policy.get_param_values())) == contents(batch)

    assert sampler.obtain_exact_episodes(2, None).worker_ids.tolist() == [0, 0, 1, 1]
    assert sampler.call("gravity") == [9.8, 9.8]
    alone = make_local(policy, "CartPole-v1", n_workers=1, **kwargs).obtain_episodes(5, seed=1)
    assert (sampler.obtain_episodes(5, seed=1).observations == alone.observations).all()


def test_surplus_episodes_are_an_error_not_dropped(make_local):
    kwargs = {"worker_class": HandWritten, "worker_args": {"episodes": 2}}
    sampler = make_local(CodedPolicy(), CodedEnv, **kwargs)
    assert len(sampler.obtain_exact_episodes(4).lengths) == 8
    with pytest.raises(mps.WorkerError, match="more episodes than the exact number"):
        sampler.obtain_exact_episodes(3)


def overriding(layout, method):
    base = layout.get("worker_class", mps.VecWorker if layout else mps.DefaultWorker)

    def override(self):
        for env in self.envs:
            env.overrides = getattr(env, "overrides", 0) + 1
        return getattr(base, method)(self)

    return {**layout, "worker_class": type("Custom", (base,), {method: override})}


@pytest.mark.parametrize("method", ["start_episode", "step_episode", "collect_episode", "rollout"])
def test_override_is_never_bypassed(make_local, layout, method):
    sampler = make_local(CodedPolicy(), CodedEnv, **overriding(layout, method))
    batch = sampler.obtain_samples(0, 100, None)
    counts = sampler.call("overrides")
    assert min(counts) > 0
    if not layout:
        assert sum(counts) == len(batch.rewards if method == "step_episode" else batch.lengths)


def test_subclass_keeps_the_promises(make_any, layout):
    sampler = make_any(CodedPolicy(), CodedEnv, **overriding(layout, "rollout"))
    batches = [sampler.obtain_samples(0, n, None) for n in (100, 7, 50)]
    for batch in batches:
        check_coded(batch)
    check_no_step_lost(batches)
    for batch, n in (sampler.obtain_exact_episodes(4), 8), (sampler.obtain_episodes(7), 7):
        check_coded(batch, whole=True)
        assert len(batch.lengths) == n


def test_subclass_can_change_what_it_returns_and_wrap_its_env(make_local):
    class Scaled(mps.DefaultWorker):
        def update_env(self, env_update):
            super().update_env(env_update)
            self.env = gym.wrappers.TransformReward(self.env, lambda reward: 2 * reward)

        def collect_episode(self):
            batch = super().collect_episode()
            batch.agent_infos["count"] = np.arange(len(batch.rewards))
            return batch

    sampler = make_local(lambda obs: np.zeros(1, int), "CartPole-v1", worker_class=Scaled)
    batch = sampler.obtain_samples(0, 50, None)
    assert set(batch.rewards) == {2}
    assert batch.agent_infos["count"].tolist() == [t for n in batch.lengths for t in range(n)]


def test_workers_run_without_a_sampler():
    factory = mps.WorkerFactory(
        n_workers=2,
        n_envs=2,
        worker_class=mps.FragmentWorker,
        worker_args={"timesteps_per_call": 3},
    )
    worker = factory(1)
    worker.update_agent(CodedPolicy())
    worker.update_env(CodedEnv())
    batches = [worker.rollout() for _ in range(5)]
    worker.shutdown()
    assert [len(batch.rewards) for batch in batches] == [6] * 5
    assert set(batches[0].worker_ids) == {1}
    check_no_step_lost(batches)
    assert factory.prepare_worker_messages(4, str) == ["4", "4"]
    with mps.LocalSampler.from_worker_factory(factory, CodedPolicy(), CodedEnv) as sampler:
        assert len(sampler.obtain_samples(num_samples=13).rewards) == 24
        assert sampler.seed == factory.seed


def test_subclass_that_steps_by_hand_is_seeded_and_checked(make_local):
    class ByHand(mps.DefaultWorker):
        bonus, episodes = 0, 1
        rollout, episode = HandWritten.rollout, HandWritten.episode

    sampler = make_local(CodedPolicy(), CodedEnv, worker_class=ByHand, check_finite=True)
    first, second = sampler.obtain_exact_episodes(1).split()
    assert first.actions[0] != second.actions[0]
    once, again = (sampler.obtain_episodes(4, seed=1) for _ in range(2))
    assert once.actions.tolist() == again.actions.tolist()
    ByHand.bonus = np.nan
    with pytest.raises(mps.WorkerError, match="rewards from rollout"):
        sampler.obtain_samples(0, 1)


def test_rebuilt_batch_keeps_its_labels(make_local, layout):
    class Rebuilds(overriding(layout, "rollout")["worker_class"]):
        def collect_episode(self):
            b = super().collect_episode()
            per_step = b.actions, b.rewards, b.env_infos, b.agent_infos, b.step_types
            infos = b.episode_infos_by_episode
            return mps.EpisodeBatch(
                b.env_spec, infos, b.observations, b.last_observations, *per_step, b.lengths
            )

    sampler = make_local(CodedPolicy(), CodedEnv, **{**layout, "worker_class": Rebuilds})
    for _ in range(3):
        check_coded(sampler.obtain_samples(0, 40))


def test_repeated_rollouts_get_new_episodes(make_local):
    class Retries(mps.DefaultWorker):
        def rollout(self):
            tries = [super(Retries, self).rollout() for _ in range(3)]
            assert len({batch.actions[0] for batch in tries}) == 3
            return tries[-1]

    sampler = make_local(CodedPolicy(), CodedEnv, worker_class=Retries)
    once, again = (sampler.obtain_episodes(2, seed=1) for _ in range(2))
    assert once.actions.tolist() == again.actions.tolist()
