import os

import pytest

from mpsampler.store.files import draft_of, locked, remove_drafts, replacing


def write_folder(path, text, error=None):
    with replacing(path) as draft:
        draft.mkdir()
        (draft / "file").write_text(text)
        if error:
            raise error


def test_failed_write_leaves_the_old_file_and_names_it(tmp_path):
    path = tmp_path / "a"
    path.write_text("old")

    def write():
        with replacing(path) as draft:
            draft.write_text("new")
            raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space") as caught:
        write()
    assert caught.value.filename == str(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_folder_appears_whole_and_replaces_no_other(tmp_path):
    path = tmp_path / "a"
    with pytest.raises(KeyboardInterrupt):
        write_folder(path, "lost", KeyboardInterrupt())
    assert not list(tmp_path.iterdir())
    draft_of(path).mkdir()  # as a kill leaves it
    write_folder(path, "first")
    with pytest.raises(OSError, match="not empty"):
        write_folder(path, "second")
    assert [(folder / "file").read_text() for folder in tmp_path.iterdir()] == ["first"]


def test_unique_drafts_do_not_meet(tmp_path):
    path = tmp_path / "a"
    with replacing(path, unique=True) as outer:
        outer.write_text("outer")
        with replacing(path, unique=True) as inner:
            inner.write_text("inner")
    assert path.read_text() == "outer"


def test_only_drafts_are_removed(tmp_path):
    (draft_of(tmp_path / "a") / "deep").mkdir(parents=True)
    draft_of(tmp_path / "b").touch()
    (tmp_path / ".mine").touch()
    remove_drafts(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".mine"]


def test_lock_keeps_a_second_writer_out_until_it_ends(tmp_path):
    with locked(tmp_path, ""), pytest.raises(ValueError, match="busy"), locked(tmp_path, "busy"):
        pass
    with locked(tmp_path, "still busy"):
        pass


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_rewritten_file_keeps_its_permissions_and_is_private_meanwhile(tmp_path, mode):
    old, new = tmp_path / "old", tmp_path / "new"
    old.touch()
    old.chmod(mode)
    os.utime(old, (0, 0))
    for path in old, new:
        with replacing(path, like=old) as draft:
            draft.write_text("secret")
            assert draft.stat().st_mode & 0o077 == 0
        assert (path.stat().st_mode & 0o777, path.read_text()) == (mode, "secret")
        assert path.stat().st_mtime > 0
