import pickle
import shelve
import signal
from pathlib import Path

import pytest

from mpsampler.rollout import describe, iter_episodes
from mpsampler.store import StoreWriter
from tests.rollout.doubles import HERE, Walk, check_against_env, cli, contents, in_a_process

COMMAND = ("rollout", "random", "--env", f"{HERE}:Signalling")
RUN = (*COMMAND, "--seed", 0, "--episodes", 12)
LOCAL = ("--backend", "local")


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -signal.SIGKILL), ("SIGINT", 130)])
def test_stopped_run_resumes_to_the_uninterrupted_result(name, status):
    result = in_a_process(*RUN, "--out", "store", "--workers", 1, "--track-progress", SIGNAL=name)
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    facts = describe("store")
    assert not facts["complete"]
    assert 0 < facts["episodes"] < 12
    check_against_env(Walk(), iter_episodes("store"), 0)
    if name == "SIGKILL":
        progress = Path("__progress_store").read_text()
        assert progress == f"{facts['episodes']} / 12 episodes completed\n"
    resumed = cli(*COMMAND, *LOCAL, "--out", "store", "--resume", "--track-progress")
    assert resumed.stdout == cli(*RUN, *LOCAL, "--out", "whole").stdout
    assert contents("store") == contents("whole")
    assert not Path("__progress_store").exists()


def test_failed_write_leaves_whole_episodes_and_resumes():
    run = (*RUN, *LOCAL, "--config", '{"env_config": {"longest": 400}}')
    cli(*run, "--out", "whole")
    size = Path("whole/episode-000000.npz").stat().st_size
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({size - 1},) * 2)"
    result = in_a_process(*run, "--out", "store", before=limit)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "File too large" in line
    assert "--resume" in line
    assert 0 < len(list(iter_episodes("store"))) < 12
    cli(*run, "--out", "store", "--resume")
    assert contents("store") == contents("whole")


def test_killed_shelf_has_a_true_count():
    in_a_process(*RUN, *LOCAL, "--out", "shelf", "--use-shelve", SIGNAL="SIGKILL")
    with shelve.open("shelf") as shelf:
        count = shelf["num_episodes"]
        assert count > 0
        assert set(shelf) == {"num_episodes", *map(str, range(count))}


def test_terminated_run_still_writes_its_pickle():
    result = in_a_process(*RUN, *LOCAL, "--out", "old.pkl", SIGNAL="SIGTERM")
    episodes = pickle.loads(Path("old.pkl").read_bytes())
    assert result.returncode == 130
    assert 0 < len(episodes) < 12
    assert all(episode[-1][4] for episode in episodes)


@pytest.mark.parametrize("larger", [{"steps": 13}, {"steps": 40}, {"episodes": 9}])
@pytest.mark.parametrize("in_a_file", [1, 2, 512])
def test_resuming_replaces_a_cut_episode_and_leftovers(roll, larger, in_a_file, monkeypatch):
    monkeypatch.setattr("mpsampler.store.writer._FILE_EPISODES", in_a_file)
    assert roll(steps=13, out="store").cut_episodes == 1
    if larger != {"steps": 13}:
        Path("store/episode-000001.npz").unlink(missing_ok=True)
        Path("store/.episode-000002.npz.unfinished").write_bytes(b"PK")
    resumed = roll(out="store", resume=True, seed=None, **larger)
    assert repr(resumed) == repr(roll(out="whole", **larger))
    assert contents("store") == contents("whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "store exists"),
        ({"resume": True, "seed": 1}, "seed 0, not 1"),
        ({"resume": True, "save_info": True}, "save_info false, not true"),
        ({"resume": True, "config": {"horizon": 3}}, "config.horizon null, not 3"),
        ({"resume": True, "env": "CartPole-v1"}, "CartPole-v1"),
        ({"resume": True, "episodes": 2}, "holds more"),
        ({"overwrite": True, "env": "Nope-v0"}, "Nope"),
    ],
)
def test_store_is_untouched_by_a_refused_run(roll, change, message):
    roll(episodes=3, out="store")
    before = contents("store")
    with pytest.raises(ValueError, match=message):
        roll(**{"episodes": 5, "out": "store", **change})
    assert contents("store") == before


@pytest.mark.parametrize("out", [["store"], ["old.pkl"], ["shelf", "--use-shelve"]])
def test_overwrite_replaces_all_of_the_output_but_only_with_episodes(out, monkeypatch):
    monkeypatch.setattr("mpsampler.store.writer._FILE_EPISODES", 2)

    def run(agent, episodes, *more):
        arguments = "--env", f"{HERE}:Walk", *LOCAL, "--episodes", episodes, "--out", *out, *more
        status = cli("rollout", agent, *arguments).exit_code
        return status, describe(out[0], allow_pickle=True)["episodes"]

    assert run("random", 5) == (0, 5)
    assert run("random", 2) == (1, 5)
    assert run(f"{HERE}:crash", 2, "--overwrite") == (1, 5)
    assert run("random", 2, "--overwrite") == (0, 2)
    assert not Path("store/episode-000002.npz").exists()


def test_overwrite_spares_files_that_are_not_ours(roll):
    Path("notes").mkdir()
    Path("notes/manifest.json").write_text("{}")
    Path("shelf.dat").write_text("mine")
    with pytest.raises(ValueError, match="not an episode store"):
        roll(out="notes", overwrite=True)
    with pytest.raises(ValueError, match="not part of a shelf"):
        roll(out="shelf", use_shelve=True, overwrite=True)
    assert contents("notes") == {"manifest.json": b"{}"}
    assert contents(".") == {"shelf.dat": b"mine"}


@pytest.mark.parametrize("out", ["file/store", "file/old.pkl"])
def test_unwritable_path_fails_before_sampling(roll, out):
    Path("file").touch()
    with pytest.raises(OSError, match="file"):
        roll(f"{HERE}:crash", out=out)


def test_two_rollouts_cannot_share_a_store(roll):
    writer = StoreWriter(Path("store"), resume=False, overwrite=False)
    with pytest.raises(ValueError, match="Another rollout"):
        roll(out="store", resume=True)
    writer.close()
