"""A file that somebody is looking at costs neither the run nor anything that it writes."""

import contextlib
import csv
import errno
import os
import sys
from pathlib import Path

import pytest

import mpsampler as mps
from mpsampler.ipc.system import files
from mpsampler.rollout import run_rollout
from mpsampler.store import EpisodeStore, StoreWriter
from mpsampler.store.files import replacing
from mpsampler.train.runs.reports import Reports
from tests.rollout.doubles import Walk, check_against_env, lean
from tests.systems import WINDOWS


@pytest.fixture
def viewing(monkeypatch):
    """Opens a file as Excel does: others may only read it. Outside Windows that is imitated."""
    if WINDOWS:
        monkeypatch.setattr(files, "_BUSY_SECONDS", 0.05)

        def view(name):
            read, share_read, existing = 1 << 31, 1, 3
            handle = files.api.create_file(name, read, share_read, None, existing, 0, None)
            return open(files.msvcrt.open_osfhandle(handle, 0), "rb")

        return view
    viewed = set()

    def refusing(method):
        def call(*args, **kwargs):
            if viewed.intersection(args) and (method.__name__ != "open" or "a" in args):
                raise PermissionError(errno.EACCES, "Permission denied")
            return method(*args, **kwargs)

        return call

    for name in "open", "replace", "unlink":
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))

    @contextlib.contextmanager
    def imitate(name):
        viewed.add(Path(name))
        yield
        viewed.remove(Path(name))

    return imitate


def texts():
    return {path.name: path.read_text() for path in Path().iterdir()}


def test_the_newest_version_stands_in_until_nobody_has_one_open(viewing, caplog):
    def write(text):
        with replacing(Path("a [1].csv"), or_beside=True) as draft:
            draft.write_text(text)

    write("1")
    with contextlib.ExitStack() as later:
        with viewing("a [1].csv"):
            write("2")
            write("3")
            assert texts() == {"a [1].csv": "1", "a [1].newer-1.csv": "3"}
            later.enter_context(viewing("a [1].newer-1.csv"))
        write("4")
        assert texts() == {"a [1].csv": "1", "a [1].newer-1.csv": "3", "a [1].newer-2.csv": "4"}
    write("5")
    assert texts() == {"a [1].csv": "5"}
    assert [message.split()[-1] for message in caplog.messages] == [
        "[1].newer-1.csv.",
        "[1].newer-2.csv.",
    ]


def test_no_row_of_a_training_is_lost(viewing, monkeypatch):
    def add(iteration, **more):
        reports.add({"training_iteration": iteration, **more})

    def rows(name):
        return list(csv.reader(texts()[name].splitlines()))[1:]

    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    reports = Reports(Path(), 0, 0)
    add(1)
    with viewing("progress.csv"):
        add(2)
        add(3)
        assert rows("progress.newer-1.csv") == [["1"], ["2"], ["3"]]
        reports = Reports(Path(), 3, 0)  # as after a kill
        add(4, loss=0.5)
    add(5)
    expected = [["1", ""], ["2", ""], ["3", ""], ["4", "0.5"], ["5", ""]]
    assert os.listdir() == ["progress.csv"] and rows("progress.csv") == expected
    Path("progress.csv").write_text("training_iteration;loss\n1;\n")  # saved by a spreadsheet
    add(6)
    assert rows("progress.csv") == [*expected, ["6", ""]]


def test_a_store_goes_on_in_a_new_file(viewing):
    with mps.LocalSampler(lean, Walk, n_workers=1) as sampler, StoreWriter("s") as writer:

        def add(first):
            writer.add(sampler.obtain_episodes(2, seed=0, first=first))
            writer.flush()

        add(0)
        with viewing("s/episode-000000.npz"):
            add(2)
            add(4)
        add(6)
        writer.finish()
    store = EpisodeStore("s")
    assert (len(store), store.n_batches) == (8, 2)
    check_against_env(Walk(), store, 0)


def test_a_rollout_outlasts_a_look_at_its_progress(viewing):
    Path("__progress_s").touch()
    with viewing("__progress_s"):
        run_rollout("random", env=Walk, episodes=3, out="s", track_progress=True, backend="local")
    assert len(EpisodeStore("s")) == 3 and sorted(os.listdir()) == ["__progress_s", "s"]
