"""An actor and a critic that share an LSTM, for ``model.use_lstm``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler import EnvSpec, EpisodeBatch
from mpsampler.data import entries
from mpsampler.data.nest import Array, Nest
from mpsampler.networks import layers, memory
from mpsampler.networks.actions import Choices
from mpsampler.networks.encoding import as_batch
from mpsampler.train.algorithms.actor_critic import Steps, StochasticPolicy, add_log_std
from mpsampler.train.policies import Inputs
from mpsampler.train.torch_policy import Exported


class RecurrentActorCritic(nn.Module):
    """The LSTM reads the body's features, and ``previous``: the last action and reward, if any."""

    def __init__(self, policy: "LSTMPolicy") -> None:
        super().__init__()
        self.body, width = policy.make_body()
        size = policy.model_config["lstm_cell_size"]
        self.lstm = nn.LSTM(width + policy.n_previous, size)
        for name, weight in self.lstm.named_parameters():
            (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(weight)
        self.head = layers.linear(size, policy.n_outputs, 0.01)
        self.value_head = layers.linear(size, 1, 1.0)
        add_log_std(self, policy)

    def forward(
        self, features: Tensor, h: Tensor, c: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of each row: the actor's outputs, and the next ``h`` and ``c``."""
        x = torch.cat([self.body(features), previous], 1)
        _, (h, c) = self.lstm(x[None], (h[None], c[None]))
        return self.head(h[0]), h[0], c[0]

    def evaluate(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """The actor's outputs and the critic's values, for whole sequences laid end to end."""
        x = torch.cat([self.body(layers.as_floats(steps["features"])), steps["previous"]], 1)
        starts = steps["positions"] == 0
        state = [steps[name][starts, None] for name in "hc"]
        hidden = memory.unroll(self.lstm, x, steps["positions"], state)
        return self.head(hidden), self.value_head(hidden).squeeze(1)


class LSTMPolicy(StochasticPolicy):
    """Keeps a state for each of a sampler's rows.

    It reports the state after each step, as "h" and "c", so that the learner can start a sequence
    anywhere. A policy that ``reports_value`` is in a rollout, and leaves that out.
    """

    stateless = False

    def __init__(self, spec: EnvSpec, config: Mapping[str, Any], seed: int) -> None:
        super().__init__(spec, config, seed)
        self._rows = self._blank_rows(0)

    @property
    def n_previous(self) -> int:
        model = self.model_config
        return int(self.n_outputs * model["lstm_use_prev_action"] + model["lstm_use_prev_reward"])

    def reset(self, do_resets: Array) -> None:
        if len(do_resets) != len(self._rows["h"]):
            self._rows = self._blank_rows(len(do_resets))
        going_on = ~np.asarray(do_resets, bool)[:, None]
        self._rows = {name: np.where(going_on, rows, 0) for name, rows in self._rows.items()}

    def observe(self, actions: Nest, rewards: Array) -> None:
        self._rows["previous"] = self._previous(actions, rewards)

    def get_row_states(self) -> dict[str, Array]:
        return self._rows

    def set_row_states(self, states: Mapping[str, Array]) -> None:
        self._rows = {name: states[name] for name in self._rows}

    def get_initial_state(self) -> list[Array]:
        return [np.zeros(self.model_config["lstm_cell_size"], np.float32) for _ in "hc"]

    def step_arrays(self, batch: EpisodeBatch) -> dict[str, Array]:
        """Also each step's state, and its position in a sequence of at most ``max_seq_len``."""
        arrays, first_rows = super().step_arrays(batch), entries.first_rows(batch.lengths)
        for name, after in self._states_after(batch).items():
            arrays[name] = np.roll(after, 1, axis=0)
            arrays[name][first_rows] = batch.initial_states[name]
        return arrays | {
            "positions": entries.offsets(batch.lengths) % self.model_config["max_seq_len"]
        }

    def last_step_arrays(self, batch: EpisodeBatch) -> dict[str, Array]:
        rows = entries.last_rows(batch.lengths)
        states = {name: after[rows] for name, after in self._states_after(batch).items()}
        return super().last_step_arrays(batch) | states | {"positions": np.zeros_like(rows)}

    def _build(self) -> nn.Module:
        return RecurrentActorCritic(self)

    def _blank_rows(self, n: int) -> dict[str, Array]:
        size = self.model_config["lstm_cell_size"]
        widths = {"h": size, "c": size, "previous": self.n_previous}
        return {name: np.zeros((n, width), np.float32) for name, width in widths.items()}

    def _previous(self, actions: Nest, rewards: Array) -> Array:
        previous = np.zeros((len(rewards), self.n_previous), np.float32)
        if self.model_config["lstm_use_prev_action"] and actions is not None:
            previous[:, : self.n_outputs] = self.actions.as_features(actions)
        if self.model_config["lstm_use_prev_reward"]:
            # The logarithm keeps large rewards from saturating the LSTM's gates.
            previous[:, -1] = np.sign(rewards) * np.log1p(np.abs(rewards))
        return previous

    def _states_after(self, batch: EpisodeBatch) -> dict[str, Array]:
        if "h" not in batch.agent_infos or "h" not in batch.initial_states:
            raise ValueError(
                "With model.use_lstm, batches must come from the trainer's own policy."
            )
        previous = self._previous(batch.actions, batch.rewards)
        return {"h": batch.agent_infos["h"], "c": batch.agent_infos["c"], "previous": previous}

    def _choose(self, inputs: Inputs) -> tuple[Choices, dict[str, Array]]:
        if len(inputs.features) != len(self._rows["h"]):
            self._rows = self._blank_rows(len(inputs.features))
        rows = (torch.from_numpy(own).to(self.device) for own in self._rows.values())
        with torch.no_grad():
            outputs, h, c = self.network(self._tensor(inputs.features), *rows)
            values = self.network.value_head(h).cpu().numpy()[:, 0] if self.reports_value else None
        choices, infos = self._draw(inputs, outputs.cpu().numpy(), values)
        state = {"h": h.cpu().numpy(), "c": c.cpu().numpy()}
        self._rows |= state
        return choices, infos if self.reports_value else infos | state

    def _act_from(
        self, batch: Nest, state: Sequence[Array] | None, prev_action: Any, prev_reward: Any
    ) -> tuple[Nest, list[Array], dict[str, Array]]:
        blank = self.get_initial_state()
        state = blank if state is None else state
        if [np.shape(part) for part in state] != [part.shape for part in blank]:
            raise ValueError(
                f"state must be two arrays of shape {blank[0].shape}, as get_initial_state() gives."
            )
        h, c = np.array(state, np.float32)[:, None]
        if not (h.any() or c.any()):  # an episode's first step, before which there was nothing
            prev_action, prev_reward = None, 0.0
        else:
            for name, given in ("prev_action", prev_action), ("prev_reward", prev_reward):
                if given is None and self.model_config[f"lstm_use_{name}"]:
                    raise ValueError(f"This model has lstm_use_{name}, so it needs {name}.")
        actions = None if prev_action is None else as_batch(prev_action, self.action_space)
        rows = self._rows
        self._rows = {"h": h, "c": c, "previous": self._previous(actions, np.r_[prev_reward or 0])}
        try:
            actions, infos = self.get_actions(batch)
            state = [self._rows["h"][0], self._rows["c"][0]]
        finally:
            self._rows = rows
        return actions, state, {key: x for key, x in infos.items() if key not in ("h", "c")}

    def _exported(self, preprocessing: Mapping[str, Array]) -> tuple[nn.Module, tuple[Tensor, ...]]:
        _, observations = super()._exported(preprocessing)
        state = map(torch.from_numpy, self._blank_rows(2).values())
        return _ExportedRecurrent(self, preprocessing), (*observations, *state)


class _ExportedRecurrent(Exported):
    def forward(self, observations: Tensor, h: Tensor, c: Tensor, previous: Tensor) -> Any:  # type: ignore[override]
        outputs, h, c = self.network(self.encode(observations), h, c, previous)
        return self.decode(outputs), h, c
