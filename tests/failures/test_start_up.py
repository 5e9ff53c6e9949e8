"""The places that people start a sampler from, and the limits that they run under."""

import gc
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest

import mpsampler as mps
from mpsampler.ipc.system import host
from tests.doubles import CodedEnv, CodedPolicy, check_coded, zero_policy
from tests.failures.helpers import run_python

UNGUARDED = """
import dataclasses, sys
import gymnasium as gym, numpy as np, mpsampler as mps
from gymnasium.envs.classic_control import CartPoleEnv

print("top")
scale = 1

@dataclasses.dataclass
class Note:
    def scaled(self):
        return scale

class Mine(CartPoleEnv):
    def step(self, action):
        return *super().step(action)[:4], {"note": Note()}

gym.register("Mine-v0", entry_point=Mine, max_episode_steps=3)
sampler = mps.MultiprocessingSampler(lambda obs: np.ones(len(obs), int), "Mine-v0", n_workers=2)
batch = sampler.obtain_exact_episodes(1, None)
scale = 2  # the class came back from the workers, and must still see this script's globals
note = batch.env_infos["note"][0]
heavy = {"torch", "ray"} & set(sys.modules)
print(batch.lengths.tolist(), type(note) is Note, note.scaled(), heavy)
"""
EXPECTED = "top\n[3, 3] True 2 set()\n"


@pytest.mark.parametrize("how", ["file", "-c", "stdin"])
def test_script_without_a_main_guard(how):
    Path("script.py").write_text(UNGUARDED)
    args = {"file": ["script.py"], "-c": ["-c", UNGUARDED], "stdin": ["-"]}[how]
    done = run_python(*args, input=UNGUARDED)
    assert (done.stdout, done.stderr) == (EXPECTED, "")


def test_script_in_a_folder_with_spaces_and_other_alphabets(monkeypatch):
    folder = Path("Мои опыты 实验 & (1)").absolute()
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path("лабиринт.py").write_text("from tests.doubles import CodedEnv\nclass Maze(CodedEnv): ...")
    script = """
import mpsampler as mps, лабиринт
from mpsampler.store import EpisodeStore, StoreWriter
from tests.doubles import CodedPolicy

with mps.MultiprocessingSampler(CodedPolicy(), лабиринт.Maze, n_workers=1) as sampler:
    with StoreWriter("эпизоды 1") as writer:
        writer.add(sampler.obtain_episodes(3))
print(len(EpisodeStore("эпизоды 1")))
"""
    Path("脚本 1.py").write_text(script, "utf-8")
    done = run_python(folder / "脚本 1.py")
    assert (done.stdout, done.stderr) == ("3\n", "")


@pytest.mark.slow
def test_ipython_kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel()
    printed = []
    try:
        reply = client.execute_interactive(
            UNGUARDED,
            timeout=120,
            output_hook=lambda m: printed.append(m["content"].get("text", "")),
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok" and "".join(printed) == EXPECTED


def test_sampler_outlives_the_thread_that_built_it(make_processes):
    built = []
    thread = threading.Thread(target=lambda: built.append(make_processes(CodedPolicy(), CodedEnv)))
    thread.start()
    thread.join()
    check_coded(built[0].obtain_samples(0, 50, None))
    assert built[0].restarts == 0


@pytest.mark.parametrize("start_method", ["exec", "fork"])
def test_parent_that_has_used_torch(make_processes, start_method):
    import torch

    def policy(observations):
        assert (torch.ones(300, 300) @ torch.ones(300, 300)).sum() == 300**3
        return torch.full((len(observations),), torch.get_num_threads())

    policy([0])
    sampler = make_processes(policy, CodedEnv, n_workers=1, start_method=start_method)
    assert set(sampler.obtain_samples(0, 5, None).actions) == {1}


def test_fork_passes_on_what_cannot_be_pickled(make_processes):
    env, policy = CodedEnv(), CodedPolicy()
    env.lock = threading.Lock()
    policy.__dict__ = {"lock": threading.Lock(), **vars(policy)}
    sampler = make_processes(policy, env, start_method="fork")
    batch = sampler.obtain_exact_episodes(1, {"value": 3})
    check_coded(batch)
    assert batch.actions[0] != batch.split()[1].actions[0]
    with pytest.raises(TypeError, match="Cannot copy the agent"):
        sampler.obtain_samples(0, 5, policy)


@pytest.mark.parametrize("start_method", ["exec", "fork"])
def test_default_socket_timeout_does_not_end_an_idle_worker(make_processes, start_method):
    socket.setdefaulttimeout(0.05)
    try:
        sampler = make_processes(CodedPolicy(), CodedEnv, start_method=start_method)
    finally:
        socket.setdefaulttimeout(None)
    threading.Event().wait(0.3)
    sampler.obtain_samples(0, 50, None)
    assert sampler.restarts == 0


def test_fork_is_refused_where_it_is_not_safe(monkeypatch):
    monkeypatch.setattr(host, "FORKS", False)
    with pytest.raises(mps.SamplerError, match=r"only on Linux.*LocalSampler"):
        mps.MultiprocessingSampler(CodedPolicy(), CodedEnv, start_method="fork")


@pytest.mark.parametrize("memfd", [True, False])
def test_batch_larger_than_dev_shm(memfd):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = [
        "unshare",
        "--mount",
        *["--map-root-user"] * (os.geteuid() != 0),
        "sh",
        "-c",
        mount,
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        assert not os.environ.get("CI"), "CI must be able to make a mount namespace"
        pytest.skip("cannot make a mount namespace")
    script = f"""
import os, psutil
import mpsampler as mps
from tests.doubles import *

if not {memfd}:
    vars(os).pop("memfd_create", None)
sampler = mps.MultiprocessingSampler(
    CodedPolicy(), WideEnv, n_workers=2, worker_class=mps.FragmentWorker, start_method="fork"
)
for steps in 100, 2400:
    check_coded(sampler.obtain_samples(0, steps, None))
assert os.listdir("/dev/shm") == []
paths = [m.path for m in psutil.Process().memory_maps()]
assert any("memfd:mpsampler" in path for path in paths) == hasattr(os, "memfd_create")
"""
    run_python("-c", script, prefix=prefix)


@pytest.mark.slow
def test_five_thousand_batches_under_a_low_descriptor_limit():
    script = """
import os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import mpsampler as mps
from tests.doubles import *

sampler = mps.MultiprocessingSampler(
    CodedPolicy(), CodedEnv, n_workers=2, worker_class=mps.FragmentWorker
)
small = [sampler.obtain_samples(0, 2, None) for _ in range(5000)]
large = []
for i in range(260):
    large.append(sampler.obtain_samples(0, 34, None, None if i else WideEnv))
    if i % 10 == 0:  # as a DataLoader does
        os.waitpid(os.fork() or os._exit(0), 0)
check_no_step_lost(small)
check_no_step_lost(large)
"""
    run_python("-c", script)


def test_failed_update_is_undone_in_an_agent_that_came_through_a_fork(make_processes):
    policy = CodedPolicy(1)
    policy.lock = threading.Lock()
    sampler = make_processes(policy, CodedEnv, start_method="fork")
    with pytest.raises(mps.WorkerError, match="undone"):
        sampler.obtain_samples(0, 10, [{"value": 7}, {"typo": 7}])
    assert set(sampler.obtain_exact_episodes(1).agent_infos["value"]) == {1}


def test_a_closed_sampler_that_is_kept_holds_no_poller(make_processes):
    def pollers():
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return sum("eventpoll" in link for link in links)

    sampler = make_processes(zero_policy, CodedEnv, n_workers=1)
    sampler.obtain_samples(0, 1)
    gc.collect()
    while_open = pollers()
    sampler.close()
    assert pollers() == while_open - 1
