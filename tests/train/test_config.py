"""Configs, their files, and the registries."""

import copy
import re
from pathlib import Path

import pytest
from gymnasium import spaces

from mpsampler import train
from mpsampler.train.config import presets
from mpsampler.train.config.files import merge, read_config
from tests.train.doubles import Counter, Spaces

YAML = "# réglages\nlr: 1e-4\nmodel:\n  hidden_sizes: [8]\nenv_config: {name: '1e3'}\n"
JSON = '{"lr": 1e-4,\n"model": {"hidden_sizes": [8]}, "env_config": {"name": "1e3"}}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.JSON", JSON), ("a.txt", JSON)])
def test_files_read_the_same_however_they_were_saved(name, text, encoding, newline):
    Path(name).write_text(text, encoding, newline=newline)
    expected = {"lr": 0.0001, "model": {"hidden_sizes": [8]}, "env_config": {"name": "1e3"}}
    assert read_config(name) == read_config(JSON) == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.yaml", b"model:\n  a: 1\n  a: 2\n", "'a' is given twice"),
        ("a.json", b'{"lr": 1, "lr": 2}', "'lr' is given twice"),
        ("a.json", b'{\n"lr": 1,\n}', "not valid JSON"),
        ("a.yaml", b"model:\n\tlr: 1\n", "line 2"),
        ("a.yaml", b"lr: !!python/name:len ''", "not valid YAML"),
        ("a.yaml", b"lr: 1\n# \xe9\n", "line 2 is not UTF-8"),
        ("a.yaml", b"- lr", "found a list"),
        ("a.yaml", b"", "found nothing"),
        ("a.yaml", None, "No such file"),
    ],
)
def test_bad_file_gets_one_line_with_its_name(name, data, message):
    if data is not None:
        Path(name).write_bytes(data)
    with pytest.raises(ValueError, match=rf"\A{name}: .*{message}.*\Z"):
        read_config(name)


def test_yaml_may_override_a_merged_key():
    Path("a.yml").write_text("a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}\n")
    assert read_config("a.yml")["b"] == {"x": 1, "y": 3}


def test_merge_is_deep_and_shares_nothing():
    base, overrides = {"a": {"b": [1], "c": 2}}, {"a": {"c": {"d": 3}}}
    result = merge(base, overrides)
    assert result == {"a": {"b": [1], "c": {"d": 3}}}
    result["a"]["b"].append(2)
    result["a"]["c"].clear()
    assert (base, overrides) == ({"a": {"b": [1], "c": 2}}, {"a": {"c": {"d": 3}}})


def test_defaults_are_left_alone(make):
    before = copy.deepcopy(train.DQNTrainer.default_config)
    config = make("DQN", model={"hidden_sizes": (3,)}, buffer_size=1e3).config
    assert config["model"]["activation"] == "relu" and repr(config["buffer_size"]) == "1000"
    config["model"]["hidden_sizes"].append(1)
    assert train.DQNTrainer.default_config == before


@pytest.mark.parametrize(
    ("run", "config", "message"),
    [
        ("PPO", {"gama": 1}, "'gama'. Did you mean 'gamma'?"),
        ("PPO", {"learning_rate": 1}, "Did you mean 'lr'?"),
        ("PPO", {"hidden_sizes": []}, "Did you mean 'model.hidden_sizes'?"),
        ("PPO", {"model": {"activaton": 1}}, "'model.activaton'. Did you mean 'model.activation'"),
        ("PPO", {"model": None}, "'model' must be a dict"),
        ("PPO", {"lr": "fast"}, "'lr' must be a number above 0, not 'fast'"),
        ("PPO", {"num_workers": True}, "'num_workers' must be a whole number"),
        ("PPO", {"backend": "ray"}, "'num_workers' cannot be 0"),
        ("PPO", {"multiagent": {"policies": {"a": None}}}, "needs a PettingZoo env"),
        ("PPO", {"model": {"conv_filters": [[1, 1, 1]]}}, "needs 3 axes"),
        ("PPO", {"env_config": {"wind": 3}}, "unexpected keyword argument 'wind'"),
        ("DQN", {"model": {"custom_model": len, "hidden_sizes": [3]}}, "Leave those out"),
        ("DQN", {"buffer_size": 2}, "'learning_starts' cannot exceed"),
        ("ES", {"rollout_fragment_length": 5}, "ES collects whole episodes"),
        ("ES", {"model": {"custom_model": len}}, "needs a torch trainer"),
    ],
)
def test_mistakes_name_their_key(make, run, config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make(run, **config)


def test_envs_that_cannot_be_learnt_are_refused(make):
    with pytest.raises(ValueError, match="DQN needs Discrete"):
        make("DQN", "Pendulum-v1")
    with pytest.raises(ValueError, match="Did you mean: `CartPole`"):
        make("ES", "CartPol-v1")
    with pytest.raises(ValueError, match="cannot read observations of the space Text"):
        make("ES", Spaces, env_config={"observations": spaces.Text(3)})


def test_every_kind_of_env_gets_its_config(make):
    train.register_env("counter", lambda env_config: Counter(env_config.pop("lengths")))
    for env, env_config in [
        ("counter", {"lengths": [3]}),
        (Counter, {"lengths": [3]}),
        ("CartPole-v1", {"max_episode_steps": 3}),
    ]:
        trainer = make("ES", env, env_config=env_config, num_envs_per_worker=2)
        assert trainer.train()["episode_len_mean"] == 3


def test_registered_trainer_extends_its_base():
    class Own(train.Trainer):
        default_config = {"extras": {}, "rollout_fragment_length": 7}  # noqa: RUF012
        open_keys = ("extras",)

        def training_step(self):
            return {"rows": len(self.sample()["default"].rewards)}

    train.register_trainer("own", Own)
    with train.get_trainer_class("own")({"extras": {"any": 1}}, "CartPole-v1") as trainer:
        assert trainer.train()["rows"] == 7
    assert train.load_agent(trainer.save("out"), allow_pickle=True).algorithm == "Own"
    with pytest.raises(ValueError, match=r"Unknown trainer 'ppo'.*PPO, DQN, .*own"):
        train.get_trainer_class("ppo")
    with pytest.raises(ValueError, match="built-in"):
        train.register_trainer("PPO", Own)


def bomb(repeat):
    lines = [f"k{i}: &k{i} " + repeat.format(", ".join([f"*k{i - 1}"] * 9)) for i in range(1, 12)]
    return "\n".join(["k0: &k0 {x: 0}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (bomb("[{}]"), "its aliases repeat more than 1,000,000"),
        (bomb("{{<<: [{}]}}"), "its aliases repeat more than 1,000,000"),
        ("a: &a {x: *a}", "it contains itself"),
        ("#" * (2**20 + 1), "the limit is 1,048,576 bytes"),
        ("[" * 60 + "]" * 60, "nested more than 50 deep"),
    ],
    ids=["lists", "merges", "cycle", "long", "deep"],
)
def test_a_config_that_is_too_large_is_refused(text, message):
    Path("a.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"a.yaml: .*{message}"):
        read_config("a.yaml")


def test_a_dict_that_contains_itself_is_refused(make):
    env_config = {}
    env_config["again"] = env_config
    with pytest.raises(ValueError, match="contains itself"):
        make("ES", env_config=env_config)


def test_a_later_change_takes_effect_or_warns(make):
    trainer = make("PPO", lr_schedule=[[0, 1e-3], [10, 1e-4]])
    trainer.config["train_batch_size"] = 10
    assert trainer.train()["timesteps_this_iter"] == 10
    for key, value, message in [
        ("model", {"hidden_sizes": [1]}, r"\['model'\] was undone"),
        ("num_epochs", 0, "undone.*must be a whole number"),
    ]:
        trainer.config[key] = value
        with pytest.warns(UserWarning, match=message):
            path = trainer.save("out")
    config = train.load_agent(path).config
    assert (config["model"]["hidden_sizes"], config["num_epochs"]) == ([64, 64], 2)


def test_a_later_value_is_not_hidden_by_its_schedule(make):
    trainer = make("PPO", lr_schedule=[[0, 1e-3], [10, 1e-4]], clip_param_schedule=[[0, 0.3]])
    trainer.config.update(lr=1e-5, clip_param=0.1)
    learnt = trainer.train()["learner"]["default"]
    assert (learnt["lr"], learnt["clip_param"]) == (pytest.approx(1e-5), 0.1)


def test_a_preset_lies_between_the_defaults_and_the_config(make):
    config = make("PPO", preset="classic", **{"lambda": 0.5}).config
    preset = presets.PRESETS["classic"]["PPO"]
    assert (config["gae_lambda"], config["gamma"]) == (0.5, preset["gamma"])


def test_mocks_answer_to_rllibs_names():
    names = "__fake", "__sigmoid_fake_data", "__parameter_tuning"
    classes = train.FailingTrainer, train.SaturatingTrainer, train.ParameterTrainer
    assert tuple(map(train.get_trainer_class, names)) == classes
