"""What the tests of inference in the parent have in common."""

import numpy as np

import mpsampler as mps
from tests.doubles import (
    EPISODE,
    STEP,
    TAG,
    SwappableSums,
    WideEnv,
    contents,
)


class Hashes:
    """Draws nothing, and acts on each row alone."""

    def __init__(self, value=0):
        self.value = value

    def set_param_values(self, params):
        self.value = int(params["value"])

    def get_actions(self, observations):
        actions = (observations[:, [TAG, EPISODE, STEP]].sum(1) + self.value).astype(int) % 1000
        return actions, {"value": np.full(len(actions), self.value), "chose": actions}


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


class OwnWorker(mps.Worker):
    def update_agent(self, update):
        pass

    def update_env(self, update):
        pass


class SumsOneAtATime(SwappableSums):
    get_actions = property()  # so hasattr denies it

    def get_action(self, observation):
        return 0, {}
