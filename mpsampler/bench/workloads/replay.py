"""The workloads that set the replay buffer beside Stable-Baselines3's."""

from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np

from mpsampler import EpisodeBatch, FragmentWorker, LocalSampler, ReplayBuffer
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Array, Env, Task
from mpsampler.bench.workloads.standard import CARTPOLE
from mpsampler.bench.workloads.workload import Workload

__all__ = ["replay_workloads"]

_CAPACITY, _BATCHES = 4096, 8


class _Noise(gymnasium.Env[Array, int]):
    """Random observations, in episodes of 100 steps."""

    action_space = gymnasium.spaces.Discrete(4)  # type: ignore[assignment]

    def __init__(self, shape: tuple[int, ...], dtype: type[np.uint8 | np.float32]) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, dtype)

    def reset(self, **_: object) -> tuple[Array, dict[str, object]]:
        self._steps = 0
        return self.observation_space.sample(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, object]]:
        self._steps += 1
        return self.observation_space.sample(), 1.0, self._steps == 100, False, {}


def _vectors() -> Env:
    return _Noise((17,), np.float32)


def _frames() -> Env:
    return gymnasium.wrappers.FrameStackObservation(_Noise((84, 84), np.uint8), 4)


class _Replay(Runner):
    """Adds the same few batches over and over, or draws minibatches of ``size`` from them."""

    def __init__(self, task: Task, size: int | None) -> None:
        with LocalSampler(
            lambda rows: np.zeros(len(rows), int),
            task.env,
            n_workers=1,
            n_envs=task.total_envs,
            worker_class=FragmentWorker,
        ) as sampler:
            batches = [sampler.obtain_samples(0, task.steps) for _ in range(_BATCHES)]
        self._size, self._steps = size, task.steps * _BATCHES
        self._build(batches)
        for _ in range(_CAPACITY // self._steps + 1):  # so that no page is touched on the clock
            self._add()

    def collect(self) -> int:
        if self._size is None:
            self._add()
            return self._steps
        self._buffer.sample(self._size)
        return self._size

    def _build(self, batches: list[EpisodeBatch]) -> None:
        self._batches, self._buffer = batches, ReplayBuffer(_CAPACITY, 0)

    def _add(self) -> None:
        for batch in self._batches:
            self._buffer.add(batch)


class _SB3Replay(_Replay):
    """Gets each vector step ready-made, as its own loop has it."""

    def _build(self, batches: list[EpisodeBatch]) -> None:
        from stable_baselines3.common import buffers

        self._rows = []
        for steps in (batch.time_major() for batch in batches):
            fields = steps.observations, steps.next_observations, steps.actions, steps.rewards
            arrays = map(np.ascontiguousarray, (*fields, steps.terminations))
            self._rows += list(zip(*arrays, strict=True))
        spec, n_envs = batches[0].env_spec, len(self._rows[0][0])
        self._infos: list[dict[str, object]] = [{}] * n_envs
        self._buffer = self._theirs = buffers.ReplayBuffer(  # type: ignore[assignment]
            _CAPACITY, spec.observation_space, spec.action_space, "cpu", n_envs
        )

    def _add(self) -> None:
        for observations, following, actions, rewards, dones in self._rows:
            self._theirs.add(observations, following, actions, rewards, dones, self._infos)


def _contenders(size: int, task: Task) -> list[Contender]:
    contenders = []
    for job, own_size in ("add", None), (f"sample {size}", size):
        theirs = Contender(
            f"SB3: {job}", [partial(_SB3Replay, task, own_size)], imports=("stable_baselines3",)
        )
        ours = Contender(job, [partial(_Replay, task, own_size)], theirs.name, target=1.0)
        contenders += [theirs, ours]
    return contenders


def replay_workloads() -> list[Workload]:
    return [
        Workload(
            f"replay-{name}",
            f"ReplayBuffer with {what}, added in fragments of 16 steps",
            replace(CARTPOLE, env=env, workers=1, envs_per_worker=8, envpool_id=None),
            partial(_contenders, size),
            needs=("stable_baselines3",),
            steps_per_env=16,
        )
        for name, what, env, size in [
            ("vectors", "17 floats", _vectors, 256),
            ("frames", "stacks of four 84 x 84 frames", _frames, 32),
        ]
    ]
