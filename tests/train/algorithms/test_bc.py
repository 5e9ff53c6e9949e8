import json
import shutil
import tracemalloc

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces

from mpsampler import EnvSpec, EpisodeBatch
from mpsampler.integrations.minari import to_minari
from mpsampler.store import StoreWriter
from mpsampler.train import BCTrainer, load_agent
from mpsampler.train.experience.offline import OfflineData
from tests.train.test_command import train as command

PLANE = spaces.Box(-np.inf, np.inf, (2,))
CHOICES = spaces.Discrete(2, start=3)
QUICK = {"seed": 0, "minibatch_size": 64, "timesteps_per_iteration": 6400, "lr": 0.01}
POINTS = np.random.default_rng(0).uniform(-1, 1, (400, 2)).astype(np.float32)


def recorded(observations, actions, action_space=CHOICES, length=10, **agent_infos):
    n, space = len(actions), spaces.Box(-np.inf, np.inf, observations.shape[1:])
    return EpisodeBatch(
        EnvSpec(space, action_space),
        {},
        observations,
        observations[::length],
        actions,
        np.zeros(n),
        {},
        agent_infos,
        lengths=[length] * (n // length),
        terminations=np.arange(n) % length == length - 1,
        truncations=np.zeros(n, bool),
    )


def stored(path, *batches, **settings):
    with StoreWriter(path) as writer:
        writer.describe(seed=0, settings=settings)
        for batch in batches:
            writer.add(batch)
        writer.finish()
    return path


def signs(points):
    return recorded(points, 3 + (points[:, 0] > 0))


def choices(trainer, *points):
    return [trainer.compute_action(point) for point in points]


@pytest.fixture
def clone(closing):
    def build(data, env=None, **config):
        return closing(BCTrainer({**QUICK, "input": data, **config}, env))

    return build


class Untouchable(gymnasium.Env):
    observation_space, action_space = PLANE, CHOICES

    def reset(self, **_):
        raise AssertionError("the env was used")

    step = reset


def test_it_learns_from_every_store_and_leaves_its_env_alone(clone):
    left, right = POINTS[POINTS[:, 0] < 0][:150], POINTS[POINTS[:, 0] > 0][:150]
    trainer = clone([stored("a", signs(left)), stored("b", signs(right))], Untouchable)
    result = trainer.train()
    assert choices(trainer, [-0.3, 0], [0.3, 0]) == [3, 4]
    assert result["episodes_total"] == 0
    assert 6400 <= result["timesteps_total"] < 6464


def test_box_actions_are_learnt_as_the_env_took_them(clone):
    """The teacher's actions overstep the bounds, and its own draws are in other units."""
    actions = 100 + 20 * POINTS[:, :1]
    batch = recorded(POINTS, actions, spaces.Box(90, 110, (1,)), unclipped_action=-POINTS[:, :1])
    trainer = clone(stored("a", batch))
    trainer.train()
    found = choices(trainer, [-0.9, 0], [-0.2, 0], [0.25, 0], [0.9, 0])
    np.testing.assert_allclose(np.ravel(found), [90, 96, 105, 110], atol=1)


def test_the_filter_is_fitted_to_the_data_once(clone):
    far = POINTS * np.float32([0.01, 1000]) + np.float32([50, 0])
    data = stored("a", recorded(far, 3 + (POINTS[:, 0] > 0)))
    trainer = clone(data, observation_filter="MeanStdFilter", timesteps_per_iteration=3200)
    trainer.train()
    trainer.restore(trainer.save("run"))
    trainer.train()
    assert choices(trainer, [49.997, 0], [50.003, 0]) == [3, 4]
    path = trainer.save("run")
    shutil.rmtree(data)
    found = load_agent(path).observation_filter
    assert found.count == 400
    np.testing.assert_allclose(found.std, far.std(0, np.float64))


@pytest.mark.parametrize("form", ["object", "id", "folder"])
def test_it_learns_from_a_minari_dataset(clone, form, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    to_minari([recorded(POINTS, 3 + (POINTS[:, 0] > 0), length=200)], "me/signs-v0")
    folder = tmp_path / "me/signs-v0"
    given = {"object": minari.load_dataset("me/signs-v0"), "id": "me/signs-v0", "folder": folder}
    monkeypatch.chdir(folder)
    trainer = clone(given[form], timesteps_per_iteration=1280)
    trainer.train()
    assert choices(trainer, [-0.5, 0], [0.5, 0]) == [3, 4]
    with open(f"{trainer.save(tmp_path / 'run')}/checkpoint.json") as file:
        assert (json.dumps(str(folder)) in file.read()) == (form != "object")


def test_a_pass_over_a_large_store_holds_little_and_misses_nothing():
    steps = np.arange(3000, dtype=np.float32)[:, None].repeat(2000, axis=1)  # 24 MB
    data = OfflineData(stored("a", recorded(steps, np.full(3000, 3))))
    rng, seen = np.random.default_rng(0), []
    tracemalloc.start()
    try:
        minibatches = data.minibatches(lambda batch: {"x": batch.observations}, 50, 2 << 20, rng)
        while len(seen) < 3000:
            seen += next(minibatches)["x"][:, 0].tolist()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(seen) == list(range(3000))
    assert np.abs(np.diff(seen)).mean() > 100
    assert peak < steps.nbytes / 2


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (
            recorded(POINTS[:, :1], np.full(400, 3)),
            r"observations in b are Box\(1,\), but .*\(2,\)",
        ),
        (recorded(POINTS, np.full(400, 3), spaces.Discrete(5)), r"actions in b are Discrete\(5\)"),
        (recorded(POINTS, np.full(400, 2)), r"actions in episode 0 of b hold 2, which is not"),
        (signs(np.where(np.arange(400)[:, None] == 25, np.nan, POINTS)), "episode 2 of b hold nan"),
    ],
)
def test_data_that_does_not_fit_is_named(clone, batch, cause):
    with pytest.raises(ValueError, match=cause):
        clone([stored("a", signs(POINTS)), stored("b", batch)], Untouchable).train()


def test_an_input_that_cannot_serve_is_named(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for given, cause in [
        ("sampler", "BC needs the config key 'input'"),
        ("nowhere", "nowhere"),
        ("no/such-v0", "neither a folder nor a Minari dataset"),
        ([], "holds no episodes"),
        (7, "must be an episode store"),
        (stored("a", signs(POINTS), filtered=True), "filtered observations"),
    ]:
        with pytest.raises(ValueError, match=cause):
            clone(given, Untouchable)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_it_takes_the_liberties_of_published_datasets(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = []
    for number, seen in enumerate(np.split(POINTS, 4)):
        n = len(seen) - number % 2  # every other one lacks its last observation
        episodes.append(
            minari.data_collector.EpisodeBuffer(
                id=number,
                observations={"place": seen, "mission": ["go"] * len(seen)},
                actions=3 + (seen[:n, 0] > 0),
                rewards=[np.nan] * n,
                terminations=[number > 1] * n,
                truncations=[False] * n,
            )
        )
    space = spaces.Dict(place=PLANE, mission=spaces.Text(5))
    minari.create_dataset_from_buffers(
        "signs-v0", episodes, observation_space=space, action_space=CHOICES
    )
    with pytest.raises(ValueError, match="Give an 'observation_space' with the other keys"):
        clone("signs-v0")
    trainer = clone("signs-v0", observation_space=spaces.Dict(place=PLANE))
    trainer.train()
    assert choices(trainer, {"place": [-0.3, 0]}, {"place": [0.3, 0]}) == [3, 4]


@pytest.mark.parametrize(("files", "reads"), [(1, 1), (2, 6)])
def test_data_that_one_buffer_holds_is_read_once(files, reads):
    data, seen = OfflineData([stored(name, signs(POINTS)) for name in "ab"[:files]]), []

    def encode(batch):
        seen.append(batch)
        return {"x": batch.observations}

    minibatches = data.minibatches(encode, len(POINTS), 1, np.random.default_rng(0))
    assert [len(next(minibatches)["x"]) for _ in range(6)] == [len(POINTS)] * 6
    assert len(seen) == reads


def test_a_stop_that_could_never_come_is_refused():
    config = json.dumps({"input": stored("a", signs(POINTS))})
    assert (
        "evaluation_interval" in command("--run BC --out b --stop-reward 1 --config", config).output
    )
