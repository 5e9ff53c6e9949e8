"""What envs had logged survives their being built again."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from mpsampler.envs.logs import keeping_files


def test_only_what_would_be_lost_is_copied():
    for name, text in {"log": "first", "appended": "a", "empty": ""}.items():
        Path(name).write_text(text)
    for text in "second", "third":
        with keeping_files():
            Path("log").write_text("a header")
            Path("log").write_text(text)
            Path("empty").write_text("")
            with open("appended", "a") as file:
                file.write("a")
    Path("log").write_text("outside")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "log": "outside",
        "before-restart-1.log": "first",
        "before-restart-2.log": "second",
        "appended": "aaa",
        "empty": "",
    }


@pytest.mark.slow
def test_a_rebuilt_worker_keeps_its_monitor_files(request):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.monitor import load_results

    from mpsampler.integrations.sb3 import MultiprocessingVecEnv

    options = {"vec_env_cls": MultiprocessingVecEnv, "vec_env_kwargs": {"n_workers": 1}}
    env = make_vec_env("CartPole-v1", 2, monitor_dir="logs", **options)
    request.addfinalizer(env.close)
    env.reset()
    lengths = []
    for step in range(80):
        if step == 40:
            os.kill(env.worker_pids[0], signal.SIGKILL)
        infos = env.step(np.zeros(2, int))[3]
        lengths += [info["episode"]["l"] for info in infos if "episode" in info]
    env.close()
    assert sorted(load_results("logs")["l"]) == sorted(lengths)
