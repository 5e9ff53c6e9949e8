import base64
import csv
import fcntl
import json
import os
import signal
import sys
from html.parser import HTMLParser
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from click.testing import CliRunner

from mpsampler.cli import main
from mpsampler.rollout.compare import command
from mpsampler.rollout.compare.agent_list import AgentSpec, read_agents
from tests.rollout.compare.doubles import entry

NAMES = ['<img src=//x>"&amp;', "=1+1", "../../up; @x", "Ünï 日本", "ünï 日本", "-" * 300]


def run(agents, *options, charset="utf-8"):
    Path("list.json").write_text(json.dumps(agents))
    quick = ["--episodes", "2", "--workers", "1", "--max-episode-length", "6"]
    arguments = ["compare", "list.json", "--out", "out", *quick, *options]
    return CliRunner(charset=charset).invoke(main, arguments, catch_exceptions=False)


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path("out/report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_the_page_the_csv_and_file_names(caplog):
    agents = [entry("fast", name) for name in NAMES]
    result = run([*agents, {"name": "gone", "path": "<script>"}], "--no-video", charset="latin-1")
    assert result.exit_code == 1
    (message,) = caplog.messages
    assert "'gone'" in message and "no such file" in message
    page = Page()
    assert set(NAMES) <= set(page.texts)
    assert not page.tags & {"img", "script"}
    with open("out/summary.csv", encoding="utf-8-sig", newline="") as file:
        names = [row["name"] for row in csv.DictReader(file)]
    assert names == [NAMES[0], "'=1+1", *NAMES[2:5], f"'{NAMES[5]}", "gone"]
    assert sorted(path.name for path in Path().iterdir()) == ["list.json", "out"]
    folders = {path.name.lower() for path in Path("out/agents").iterdir()}
    assert len(folders) == len(NAMES)
    assert all(name.replace("-", "").isalnum() and name[0] != "-" for name in folders)


def test_report_holds_a_labelled_video_with_each_agent_in_its_place():
    agents = [entry("up"), entry("down"), entry("up", "unseen", "unseen_puppet")]
    result = run([*agents, entry("up", "duet", "Duet")])
    assert result.exit_code == 0
    page = Page()
    assert any(text.startswith("No video:") and "render" in text for text in page.texts)
    assert all(link.startswith("data:") for link in page.links)
    (video,) = [link for link in page.links if link.startswith("data:video/mp4")]
    Path("embedded.mp4").write_bytes(base64.b64decode(video.partition(",")[2]))
    header, *frames = imageio_ffmpeg.read_frames("embedded.mp4")
    assert len(frames) == 6
    last = np.frombuffer(frames[-1], np.uint8).reshape(*header["size"][::-1], 3)
    tiles = np.split(last, 3, axis=1)
    middles = [tile[len(tile) // 2, tile.shape[1] // 2] for tile in tiles]
    np.testing.assert_allclose(middles, [(255, 0, 0), (0, 0, 255), (0, 0, 0)], atol=10)
    labels = [tile[:20].min(axis=2) > 128 for tile in tiles]
    assert 0 < labels[0].sum() < labels[1].sum()  # "1. up" takes less ink than "2. down"


def test_missing_video_extra_is_named_and_costs_no_results(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    result = run([entry("up")])
    assert result.exit_code == 0
    assert 'pip install ".[video]"' in caplog.text
    assert "svg" in Page().tags and "video" not in Page().tags


@pytest.mark.parametrize(
    ("agents", "options", "cause"),
    [
        ([], [], "must be a list of agents"),
        ({"name": "a", "path": "random"}, [], "must be a list of agents"),
        (["a"], [], "agent 1 must be a mapping"),
        ([entry("up"), {"name": "b"}], [], "agent 2 has no path"),
        ([entry("up", " ")], [], "agent 1 has no name"),
        ([entry("up", 1.1)], [], "the name 1.1, which is not text"),
        ([entry("up", "a\x1b[2Jb")], [], "control character"),
        ([entry("up") | {"env": "x"}], [], "unknown key 'env'"),
        ([entry("up", "\u00e9"), entry("up", "e\u0301 ")], [], "agents 1 and 2 are both named"),
        ([entry("up")], ["--episodes", "0"], "episodes must be at least 1"),
        ([entry("up")], ["--length", "2"], "length must be at least 8"),
        ([entry("up")], ["--out", "list.json"], "is a file"),
        ([entry("up")], ["--out", "list.json/out"], "Not a directory"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(agents, options, cause):
    result = run(agents, *options)
    (line,) = result.output.splitlines()
    assert (result.exit_code, cause in line) == (1, True)
    assert not Path("out").exists()


def test_files_of_others_and_of_running_or_newer_comparisons_are_left_alone():
    Path("out").mkdir()
    Path("out/summary.csv").write_text("mine")
    assert "summary.csv was not made by a comparison" in run([entry("up")]).output
    Path("out/comparison.json").write_text('{"format_version": 2}')
    assert "Upgrade mpsampler" in run([entry("up")]).output
    with open("out/comparison.json") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another comparison is writing" in run([entry("up")]).output
    assert Path("out/summary.csv").read_text() == "mine"


def test_module_that_another_of_its_name_would_stand_in_for_is_refused():
    Path("json.py").write_text("def loads(observations): ...")
    assert "another module 'json' is loaded" in run([entry("up") | {"path": "json:loads"}]).output


def test_yaml_saved_on_windows_is_read_relative_to_its_folder():
    Path("lab").mkdir()
    text = "agents:\r\n- name: 'é '\r\n  path: runs\\a\r\n  run_name: PPO\r\n  env_name:\r\n"
    Path("lab/list.yaml").write_bytes(text.encode("utf-16"))
    entries, _ = read_agents("lab/list.yaml")
    assert entries == [AgentSpec("é", Path("lab/runs/a").absolute(), None, "PPO")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_has_another_status_than_a_failed_agent(monkeypatch, number):
    monkeypatch.setattr(command, "compare_agents", lambda *_, **__: signal.raise_signal(number))
    handler = signal.default_int_handler if number == signal.SIGINT else signal.SIG_IGN
    before = signal.signal(number, handler)
    try:
        assert run([], "--no-video").exit_code == 130
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize(("library", "expected"), [("libEGL.so.1", "egl"), (None, None)])
def test_mujoco_films_through_egl_if_there_is_one_and_no_display(monkeypatch, library, expected):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("ctypes.util.find_library", lambda _: library)
    run([])
    assert os.environ.get("MUJOCO_GL") == expected
