"""Trainers that learn on the samplers.

Beside those of RLlib's keys that :doc:`/rllib` explains, they take these:

- ``sgd_minibatch_size``, ``num_sgd_iter``, ``lambda`` and ``grad_norm_clipping``, for
  ``minibatch_size``, ``num_epochs``, ``gae_lambda`` and ``grad_clip``.
- ``timesteps_per_iteration`` for ``min_timesteps_per_iteration``, if the algorithm lacks it, and
  ``min_time_s_per_reporting`` for ``min_iter_time_s``.
- ``exploration_final_eps`` for ``final_epsilon``. The product of ``exploration_fraction`` (0.1) and
  ``schedule_max_timesteps`` (100,000) is ``epsilon_timesteps``. Ape-X reads none of these, nor the
  epsilons in ``exploration_config``.
- ``final_prioritized_replay_beta``, with ``prioritized_replay_beta_annealing_timesteps`` or
  ``beta_annealing_fraction``, for ``prioritized_replay_beta_schedule``.
- ``episodes_per_batch`` and ``stepsize``, for ES's ``population_size`` and ``lr``.
- ``clip_rewards`` None, which clips on Atari games.
- ``multiagent.policy_graphs`` for ``policies``, and ``vf_share_layers`` for that of ``model``.
- Under ``model``: ``fcnet_hiddens`` and ``fcnet_activation``, which SAC does not read, for
  ``hidden_sizes`` and ``activation``; ``custom_options`` for ``custom_model_config``; and
  ``lstm_use_prev_action_reward`` for both of its parts.

The modules ``ppo``, ``dqn`` and ``es`` have a ``DEFAULT_CONFIG``, and ``get_agent_class`` is
``get_trainer_class``.
"""

from typing import TYPE_CHECKING, Any

from mpsampler.envs.adapters.dict_envs import MultiAgentEnv
from mpsampler.envs.resolver import register_env
from mpsampler.train.algorithms.es import ESTrainer
from mpsampler.train.algorithms.mocks import FailingTrainer, ParameterTrainer, SaturatingTrainer
from mpsampler.train.algorithms.script import Reporter, ScriptTrainer
from mpsampler.train.experience.callbacks import DefaultCallbacks, EpisodeView
from mpsampler.train.experience.inputs import InputReader, IOContext
from mpsampler.train.registry import (
    BUILT_IN_MODELS,
    ModelCatalog,
    built_in_class,
    get_agent_class,
    get_trainer_class,
    register_model,
    register_trainer,
)
from mpsampler.train.rllib.fixed_policies import FixedPolicy
from mpsampler.train.rllib.names import DQNTorchPolicy, PPOTorchPolicy, pretty_print
from mpsampler.train.rllib.preprocessors import Preprocessor
from mpsampler.train.saving.saved import SavedAgent, describe_checkpoint, is_checkpoint, load_agent
from mpsampler.train.trainer import Trainer

if TYPE_CHECKING:
    from mpsampler.train.algorithms.a3c import A3CTrainer
    from mpsampler.train.algorithms.apex import ApexTrainer
    from mpsampler.train.algorithms.bc import BCTrainer
    from mpsampler.train.algorithms.dqn import DQNTrainer
    from mpsampler.train.algorithms.pg import PGTrainer
    from mpsampler.train.algorithms.ppo import PPOTrainer
    from mpsampler.train.algorithms.sac import SACTrainer
    from mpsampler.train.rllib.model_v2 import FullyConnectedNetwork, TorchModelV2

__all__ = [
    "A3CTrainer",
    "ApexTrainer",
    "BCTrainer",
    "DQNTorchPolicy",
    "DQNTrainer",
    "DefaultCallbacks",
    "ESTrainer",
    "EpisodeView",
    "FailingTrainer",
    "FixedPolicy",
    "FullyConnectedNetwork",
    "IOContext",
    "InputReader",
    "ModelCatalog",
    "MultiAgentEnv",
    "PGTrainer",
    "PPOTorchPolicy",
    "PPOTrainer",
    "ParameterTrainer",
    "Preprocessor",
    "Reporter",
    "SACTrainer",
    "SaturatingTrainer",
    "SavedAgent",
    "ScriptTrainer",
    "TorchModelV2",
    "Trainer",
    "describe_checkpoint",
    "get_agent_class",
    "get_trainer_class",
    "is_checkpoint",
    "load_agent",
    "pretty_print",
    "register_env",
    "register_model",
    "register_trainer",
]


def __getattr__(name: str) -> Any:
    """The trainers and models that need torch are imported on first use."""
    if name in BUILT_IN_MODELS:
        return built_in_class(name)
    if name in __all__:
        return built_in_class(name.removesuffix("Trainer").upper())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
