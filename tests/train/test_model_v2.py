"""Custom models as RLlib's users write them."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Normal

import mpsampler as mps
from mpsampler import train
from mpsampler.train import FullyConnectedNetwork, TorchModelV2
from tests.train.doubles import Chain, Spaces, flat_weights


class Wrapping(TorchModelV2, nn.Module):
    def __init__(self, *arguments):
        TorchModelV2.__init__(self, *arguments)
        nn.Module.__init__(self)
        self.inner = FullyConnectedNetwork(*arguments)

    def forward(self, input_dict, state, seq_lens):
        return self.inner(input_dict, state, seq_lens)[0], []

    def value_function(self):
        self.values = self.inner.value_function().reshape(-1, 1)
        return self.values


class Masking(nn.Module, TorchModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **options):
        nn.Module.__init__(self)
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        places = spaces.Box(0, 1, (obs_space.original_space["place"].n,))
        self.inner = FullyConnectedNetwork(places, action_space, num_outputs, options, name)

    def forward(self, input_dict, state, seq_lens):
        scores, _ = self.inner({"obs": input_dict["obs"]["place"]})
        lowest = torch.finfo(torch.float32).min
        return scores + input_dict["obs"]["action_mask"].log().clamp(min=lowest), state

    def value_function(self):
        return self.inner.value_function()


@pytest.mark.parametrize("run", ["PPO", "DQN", "PG", "A3C"])
@pytest.mark.slow
def test_it_trains_in_workers_and_comes_back_from_a_checkpoint_and_an_export(make, run):
    train.ModelCatalog.register_custom_model("mine", Wrapping)
    model = {"custom_model": "mine", "fcnet_hiddens": [7]}
    trainer = make(run, model=model, num_workers=1, observation_filter="MeanStdFilter")
    before = flat_weights(trainer)
    trainer.train()
    assert trainer.get_policy().model.inner.body[0].out_features == 7
    assert not np.array_equal(before, flat_weights(trainer))

    observations = np.random.default_rng(0).normal(0, 0.1, (30, 4)).astype(np.float32)
    actions = list(map(trainer.compute_action, observations))
    exported = torch.export.load(trainer.export_model("model")).module()
    assert exported(torch.from_numpy(observations)).argmax(1).tolist() == actions
    path = trainer.save("out")
    train.registry._models.clear()
    for name, weight in train.load_agent(path, allow_pickle=True).policy.get_weights().items():
        np.testing.assert_array_equal(weight, trainer.get_policy().get_weights()[name])


def test_it_sees_observations_as_rllib_gives_them(make):
    seen = []

    class Watching(Wrapping):
        def forward(self, input_dict, state, seq_lens):
            seen.append(input_dict)
            return super().forward(input_dict, state, seq_lens)

    parts = spaces.Discrete(3, start=1), spaces.Box(0, 255, (2, 2), np.uint8)
    space = spaces.Dict(action_mask=spaces.MultiBinary(3), parts=spaces.Tuple(parts))
    trainer = make(
        "PPO", Spaces, env_config={"observations": space}, model={"custom_model": Watching}
    )
    observation = {"action_mask": np.int8([0, 1, 1]), "parts": (3, np.uint8([[0, 7], [9, 255]]))}
    trainer.compute_action(observation)
    assert seen[-1]["obs"]["action_mask"].tolist() == [[0, 1, 1]]
    assert [x.tolist() for x in seen[-1]["obs"]["parts"]] == [[[0, 0, 1]], [[[0, 7], [9, 255]]]]
    assert seen[-1]["obs_flat"].tolist() == [spaces.flatten(space, observation).tolist()]


def test_its_outputs_are_read_in_rllibs_order(make):
    class Wide(Wrapping):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            nn.init.normal_(self.inner.head.weight, std=0.2)

    class Unpaid(Spaces):
        def step(self, action):
            return self.observation_space.sample(), 0.0, False, False, {}

    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3), spaces.Box(-1, 1, (1,))])
    config = {"observations": spaces.Box(-1, 1, (3,)), "actions": actions}
    trainer = make("PPO", Unpaid, env_config=config, model={"custom_model": Wide})
    learner = trainer._learners["default"]
    with mps.LocalSampler(
        learner.policy,
        Unpaid(config),
        n_workers=1,
        n_envs=8,
        seed=0,
        worker_class=mps.FragmentWorker,
    ) as sampler:
        batch = sampler.obtain_samples(0, 2000, None)
    log_probs, entropy, _ = learner.evaluate_actions(learner.steps_of(batch))

    outputs, _ = learner.network.body.model({"obs": torch.from_numpy(batch.observations)})
    normal = Normal(outputs[:, [0, 1, 7]], outputs[:, [2, 3, 8]].exp())
    choice, drawn = Categorical(logits=outputs[:, 4:7]), batch.agent_infos["unclipped_action"]
    expected = normal.log_prob(torch.tensor(drawn)).sum(1)
    expected += choice.log_prob(torch.tensor(batch.actions[1]))
    torch.testing.assert_close(log_probs, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(entropy, (normal.entropy().sum(1) + choice.entropy()).mean())
    noise = (torch.tensor(drawn) - normal.mean) / normal.stddev
    assert normal.stddev.std() > 0.3 and noise.std().item() == pytest.approx(1, abs=0.06)


def test_with_no_heads_dqn_takes_its_outputs_for_q_values(make):
    model = {"custom_model": Masking, "custom_model_config": {"fcnet_hiddens": [32]}}
    trainer = make(
        "DQN", Chain, model=model, dueling=False, gamma=0.5, n_step=1, target_update_interval=10
    )
    for _ in range(20):
        trainer.train()
    first = {"place": torch.tensor([[1.0, 0, 0]]), "action_mask": torch.ones(1, 3)}
    q, _ = trainer.get_policy().model.forward({"obs": first}, [], None)
    assert q[0, 2].item() == pytest.approx(5.5, abs=0.2)


def test_an_input_that_it_changes_in_place_stays_whole(make):
    def halving(in_place):
        class Halving(Wrapping):
            def forward(self, input_dict, state, seq_lens):
                x = input_dict["obs"]
                return self.inner({"obs": x.mul_(0.5) if in_place else x * 0.5})

        trainer = make("PPO", "Pendulum-v1", model={"custom_model": Halving})
        trainer.train()
        return flat_weights(trainer)

    np.testing.assert_array_equal(halving(True), halving(False))


def test_under_an_lstm_it_gives_the_features(make):
    trainer = make("PPO", model={"custom_model": Wrapping, "use_lstm": True})
    assert trainer.train()["learner"]["default"]["updates"] > 0
    assert trainer.get_policy().network.lstm.input_size == 256


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (
            {"forward": lambda self, x, state, _: (x["obs"], state)},
            "4 outputs, but num_outputs is 2",
        ),
        ({"forward": lambda self, x, state, _: x["obs"][:, :2]}, "tensor and the state"),
        ({"forward": lambda self, x, state, _: x["prev_actions"]}, "prev_actions"),
        ({"value_function": TorchModelV2.value_function}, "no value_function"),
        ({"value_function": lambda self: torch.zeros(2, 2)}, "one value for each row"),
        ({"get_initial_state": lambda self: [torch.zeros(2)]}, "state of its own"),
        ({"custom_loss": lambda self, loss, _: loss}, "custom_loss"),
    ],
)
def test_what_cannot_run_is_refused_at_once(make, methods, message):
    with pytest.raises(ValueError, match=message):
        make("PPO", model={"custom_model": type("Odd", (Wrapping,), methods)})


class OwnMask(Chain):
    """Under a key that the trainer does not know. At the end it allows nothing."""

    observation_space = spaces.Dict(legal=spaces.MultiBinary(3), place=spaces.Discrete(3))

    def reset(self, **keywords):
        return self.renamed(*super().reset(**keywords))

    def step(self, action):
        assert self.legal[action]
        return self.renamed(*super().step(action))

    def renamed(self, observation, *rest):
        self.legal = observation["action_mask"] * (observation["place"] < 2)
        return {"legal": np.int8(self.legal), "place": observation["place"]}, *rest


@pytest.mark.parametrize(
    ("run", "config"), [("DQN", {"dueling": False}), ("PPO", {"entropy_coeff": 0.01, "lr": 0.01})]
)
def test_it_may_mask_actions_itself(make, run, config):
    class Masks(Wrapping):
        def forward(self, input_dict, state, seq_lens):
            mask = input_dict["obs"]["legal"].view(-1).view(-1, 3)  # which needs it contiguous
            return self.inner(input_dict)[0] + mask.log(), state

    trainer = make(run, OwnMask, model={"custom_model": Masks}, **config)
    for _ in range(10):
        trainer.train()
    assert trainer.evaluate()["evaluation"]["episode_reward_mean"] == 6


def test_it_runs_once_for_an_action_and_its_value(make):
    policy, calls = make("PPO", model={"custom_model": Wrapping}).get_policy(), []
    policy.reports_value = True
    policy.network.body.model.inner.head.register_forward_hook(lambda *_: calls.append(1))
    assert "value" in policy.compute_single_action(np.zeros(4))[2] and calls == [1]


@pytest.mark.parametrize(
    ("asked", "config", "width"), [(None, {}, 5), (3, {"no_final_linear": 1}, 3)]
)
def test_a_fully_connected_network_can_end_in_a_hidden_layer(asked, config, width):
    config = config | {"fcnet_hiddens": [4, 5], "fcnet_activation": "relu"}
    network = FullyConnectedNetwork(spaces.Box(-9, 9, (2,)), None, asked, config, "")
    outputs, _ = network({"obs": torch.randn(50, 2)})
    assert outputs.shape == (50, width) == (50, network.num_outputs) and outputs.min() == 0
