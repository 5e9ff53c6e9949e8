"""The pinned, non-blocking path: against a stand-in for CUDA, and on a GPU if there is one."""

import ctypes
import gc
import types

import numpy as np
import pytest
import torch

import mpsampler as mps
from mpsampler.policies import devices
from tests.doubles import STEP, SwappableSums, WideEnv, check_coded, check_sums

OPTIONS = {"inference": "parent", "n_envs": 4, "worker_class": mps.FragmentWorker}


class FakeCuda:
    """Like the real one, it makes a non-blocking copy only when it is waited for."""

    def __init__(self):
        self.pinned, self.pending, self.waits = {}, [], 0

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size, flags):
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        ctypes.string_at(address, self.pinned.pop(address))  # it must still be mapped

    def current_stream(self, device):
        return self

    def synchronize(self):
        self.waits += 1
        while self.pending:
            np.copyto(*self.pending.pop())

    def is_pinned(self, array):
        return any(0 <= array.ctypes.data - start < size for start, size in self.pinned.items())

    def tensor(self, values):
        def to(device, non_blocking):
            assert device == "cpu" and non_blocking
            self.pending.append((np.full_like(values, -1), values))
            return self.pending[-1][0]

        return types.SimpleNamespace(
            is_cuda=True, device="cuda:0", detach=lambda: types.SimpleNamespace(to=to)
        )


def test_observations_are_pinned_once_and_a_tick_waits_once(monkeypatch):
    class OnDevice:
        def get_actions(self, observations):
            were_pinned.append(cuda.is_pinned(observations))
            steps = observations[:, STEP].astype(int)
            return cuda.tensor(steps % 3), {"a": cuda.tensor(steps), "b": cuda.tensor(2 * steps)}

    cuda, were_pinned = FakeCuda(), []
    monkeypatch.setattr(devices, "_cuda", lambda: cuda)
    with mps.MultiprocessingSampler(OnDevice(), WideEnv, n_workers=2, **OPTIONS) as sampler:
        batches = [sampler.obtain_samples(0, 40) for _ in range(2)]
        assert len(cuda.pinned) == 1
    for batch in batches:
        check_coded(batch)
        steps = batch.observations[:, STEP]
        assert (batch.actions == steps % 3).all() and (batch.agent_infos["b"] == 2 * steps).all()
    assert were_pinned == [True] * 20 and cuda.waits == 20
    del sampler
    gc.collect()
    assert not cuda.pinned


def test_row_states_on_a_device_come_back_in_one_wait(monkeypatch, make_processes):
    class OnDevice(SwappableSums):
        def get_actions(self, observations):
            were_pinned.append(cuda.is_pinned(observations))
            return super().get_actions(observations)

        def get_row_states(self):
            reads.append(cuda.waits)
            return {"state": cuda.tensor(self.state), "twice": cuda.tensor(2 * self.state)}

    cuda, were_pinned, reads = FakeCuda(), [], []
    monkeypatch.setattr(devices, "_cuda", lambda: cuda)
    sampler = make_processes(OnDevice(), lambda: WideEnv(shortest=99, longest=99), **OPTIONS)
    check_sums([sampler.obtain_samples(0, 40) for _ in range(2)])
    assert reads == list(range(cuda.waits)) and were_pinned[-8:] == [True] * 8


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_a_module_on_a_device_gives_what_it_computes(make_processes, device):
    class Steps(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(3.0, dtype=torch.float64))

        def forward(self, observations):
            assert observations.device.type == device
            return (observations[:, STEP] * self.scale).long()

    batch = make_processes(Steps().to(device), WideEnv, **OPTIONS).obtain_samples(0, 400)
    check_coded(batch)
    assert (batch.actions == 3 * batch.observations[:, STEP]).all()
