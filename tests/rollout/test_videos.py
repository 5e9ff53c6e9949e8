import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest

from mpsampler.rollout import load_episodes
from mpsampler.rollout.video.encoding import write_video
from mpsampler.rollout.video.monitor import captions
from tests import games
from tests.rollout.doubles import HERE, Swarm, Walk, cli, seed_of


def frames_of(path):
    with imageio.get_reader(path) as reader:
        return [np.array(frame) for frame in reader]


def steps_shown(path):
    return [round(frame[-4, -4, 0] / 20) for frame in frames_of(path)]


def test_monitor_films_each_episode_and_stores_no_frames(roll):
    roll(steps=13, out="runs/it's 100%d", monitor=True, save_info=True)
    batch, videos = load_episodes("runs/it's 100%d"), sorted(Path("runs/monitor").iterdir())
    assert videos[0].name == "it's 100%d-episode-000000.mp4"
    copies = [
        Path("copy.mp4").write_bytes(v.read_bytes()) and steps_shown("copy.mp4") for v in videos
    ]
    assert copies == [list(range(n)) for n in batch.lengths]
    assert batch.env_infos.keys() <= {"t", "why", "_why"}


def test_videos_are_replaced_only_with_overwrite(roll):
    roll(episodes=2, monitor=True, video="one.gif")
    for again in {"monitor": True}, {"video": "one.gif"}:
        with pytest.raises(ValueError, match="exists"):
            roll(episodes=1, **again)
    roll(episodes=1, monitor=True, overwrite=True)
    assert [file.name for file in Path("monitor").iterdir()] == ["episode-000000.mp4"]


@pytest.mark.parametrize("min_frames", [8, 100])
def test_min_frames_takes_the_first_long_enough_or_else_the_longest(roll, min_frames):
    lengths = [Walk().reset(seed=seed_of(0, k))[1]["length"] for k in range(10)]
    expected = next((n for n in lengths if n >= min_frames), max(lengths))
    assert lengths[0] < expected
    roll(episodes=1, video="one.gif", min_frames=min_frames)
    assert steps_shown("one.gif") == list(range(expected))


def test_overlay_shows_the_moment_before_each_step(roll):
    overlay = ["step", "return", "value"]
    config = {"env_config": {"shortest": 3, "longest": 3}}
    roll(f"{HERE}:Counter", episodes=1, config=config, out="store", video="a.gif", overlay=overlay)
    assert captions(load_episodes("store"), overlay) == [
        ["step 0", "return 0.00", "value 0.50"],
        ["step 1", "return 1.25", "value 1.00"],
        ["step 2", "return 3.75", "value 1.50"],
    ]
    assert all(frame[:40].max() > 200 > frame[50:].max() for frame in frames_of("a.gif"))
    with pytest.raises(ValueError, match="reports no agent info"):
        roll(video="b.gif", overlay=["value"])


def test_game_has_one_frame_for_each_move(roll):
    def make(render_mode=None):
        return games.pettingzoo.make(
            "aec", "classic/tictactoe-v3", render_mode=render_mode, screen_height=90
        )

    summary = roll(env=make, episodes=1, video="game.mp4", overlay=["return"])
    assert len(frames_of("game.mp4")) == summary.steps


def test_env_is_shown_only_with_render(roll, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    roll(episodes=1)
    assert not Path("shown").exists()
    roll(episodes=1, render=True, backend=None)
    assert Path("shown").exists()
    with pytest.raises(ValueError, match="does not take render_mode"):
        roll(env=Swarm, monitor=True)


def test_failed_video_leaves_the_old_file():
    Path("old.mp4").write_text("old")
    with pytest.raises(ValueError, match="differ in size"):
        write_video("old.mp4", (np.zeros((n, n), np.uint8) for n in (8, 9)), 10)
    with pytest.raises(OSError, match="No such file"):
        write_video("absent/new.mp4", [np.zeros((8, 8), np.uint8)], 10)
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"old.mp4": "old"}


def test_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    monkeypatch.setenv("MUJOCO_GL", "egl")
    result = cli("rollout", "random", "--env", "CartPole-v1", "--monitor")
    assert result.exit_code == 1
    assert 'pip install ".[video]"' in result.stderr
