"""Evolution strategies (Salimans et al., 2017), with numpy alone."""

import math
from typing import Any, ClassVar

import numpy as np

from mpsampler.data.multi_agent import MultiAgentBatch
from mpsampler.data.nest import Array
from mpsampler.train.algorithms.adam import Adam
from mpsampler.train.config.keys import (
    NOT_NEGATIVE,
    POSITIVE,
    Rule,
    one_of,
    optional,
    unused,
    whole,
)
from mpsampler.train.policies import Weights
from mpsampler.train.policy_set import DEFAULT_POLICY_ID
from mpsampler.train.trainer import Trainer

_MEMBERS_PER_WORKER = 16  # in one call, whose episodes must all fit in memory


class ESTrainer(Trainer):
    """Tries each perturbation of the weights for one episode in each env of one worker."""

    name = "ES"
    default_config: ClassVar[dict[str, Any]] = {
        "rollout_fragment_length": None,
        "batch_mode": "complete_episodes",
        "gamma": 1.0,
        "lr": 0.03,
        "model": {"hidden_sizes": [32]},
        "population_size": 32,
        "noise_stdev": 0.1,
        "l2_coeff": 0.005,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        "rollout_fragment_length": unused("ES collects whole episodes"),
        "batch_mode": one_of("complete_episodes"),
        "device": Rule("'cpu', as ES uses numpy alone", lambda value: value == "cpu"),
        "inference": optional(one_of("workers")),
        "population_size": whole(2),
        "noise_stdev": POSITIVE,
        "l2_coeff": NOT_NEGATIVE,
    }
    _live_keys = ("lr", "gamma", "population_size", "noise_stdev", "l2_coeff")
    _explores = False

    def setup(self) -> None:
        self._optimisers = {
            policy_id: Adam(_flatten(policy.get_param_values()).size)
            for policy_id, policy in self._policies.trained.items()
        }

    def training_step(self) -> dict[str, Any]:
        config, rng = self.config, np.random.default_rng(self._seed_for("noise"))
        pairs = math.ceil(config["population_size"] / 2)  # perturbations come in mirrored pairs
        weights = self._policies.weights()
        centres = {policy_id: _flatten(weights[policy_id]) for policy_id in self._optimisers}
        noise = {
            key: rng.standard_normal((pairs, x.size), np.float32) for key, x in centres.items()
        }

        def member(index: int) -> dict[str, Weights]:
            step = config["noise_stdev"] * (-1) ** index
            return {
                key: _unflatten(centre + step * noise[key][index // 2], weights[key])
                for key, centre in centres.items()
            }

        fitness = {policy_id: np.full(2 * pairs, np.nan) for policy_id in centres}
        size = _MEMBERS_PER_WORKER * self._collector.n_workers
        for first in range(0, 2 * pairs, size):
            members = [member(index) for index in range(2 * pairs)[first : first + size]]
            for policy_id, own in self._try_out(members).items():
                fitness[policy_id][first : first + size] = own

        statistics = {}
        for policy_id, centre in centres.items():
            ranks = centred_ranks(fitness[policy_id])
            # A pair says nothing if the policy had no part in one of its episodes.
            ascent = np.nan_to_num(ranks[::2] - ranks[1::2]) @ noise[policy_id] / (2 * pairs)
            gradient = config["l2_coeff"] * centre - ascent
            self._optimisers[policy_id].step(centre, gradient, config["lr"])
            self.set_weights({policy_id: _unflatten(centre, weights[policy_id])})
            statistics[policy_id] = {"weight_norm": float(np.linalg.norm(centre))}
        return {"learner": statistics}

    def _try_out(self, members: list[dict[str, Weights]]) -> dict[str, Array]:
        """For each trained policy that acted, each member's mean return, or NaN if it sat out."""
        collector, episodes = self._collector, self.config["num_envs_per_worker"]
        weights = self._policies.weights()  # anew, as a callback may add or remove opponents
        updates = [self._policies.as_update(weights | own) for own in members]
        parameters = [update for update in updates for _ in range(episodes)]
        batches = collector.take(
            lambda: collector.sampler.obtain_episodes(
                len(parameters), parameters=parameters, update_filter=True
            )
        )
        whole = batches if isinstance(batches, MultiAgentBatch) else batches[DEFAULT_POLICY_ID]
        fitness = {}
        for policy_id in self._optimisers.keys() & batches.keys():
            returns = batches[policy_id].returns(self.config["gamma"])
            if not np.isfinite(returns).all():
                raise FloatingPointError("An episode's return is NaN or infinite.")
            owners = np.searchsorted(whole.episode_ids, batches[policy_id].episode_ids) // episodes
            counts = np.bincount(owners, minlength=len(members))
            sums = np.bincount(owners, returns, len(members))
            fitness[policy_id] = sums / np.where(counts, counts, np.nan)
        return fitness

    def get_state(self) -> dict[str, Any]:
        return {"optimisers": {key: own.get_state() for key, own in self._optimisers.items()}}

    def set_state(self, state: dict[str, Any]) -> None:
        for policy_id in self._optimisers.keys() & state["optimisers"].keys():
            self._optimisers[policy_id].set_state(state["optimisers"][policy_id])


def centred_ranks(values: Array) -> Array:
    """Ranks from -0.5 to 0.5; NaN stays. Ties share a rank, so that a plateau pushes nowhere."""
    ordered = np.sort(values[~np.isnan(values)])
    ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right") - 1) / 2
    return np.where(np.isnan(values), np.nan, ranks / max(len(ordered) - 1, 1) - 0.5)


def _flatten(weights: Weights) -> Array:
    return np.concatenate([array.ravel() for array in weights.values()])


def _unflatten(flat: Array, like: Weights) -> Weights:
    weights, start = {}, 0
    for name, array in like.items():
        weights[name] = flat[start : start + array.size].reshape(array.shape)
        start += array.size
    return weights
