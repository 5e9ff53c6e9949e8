"""An LSTM or GRU policy that keeps its state by row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import to_numpy
from mpsampler.data.nest import Array, Nest, leaves
from mpsampler.policies.interface import as_tensors


class RecurrentPolicy(nn.Module):
    """Samples actions from ``head(rnn(encoder(observation)))``, and reports ``log_prob``.

    Its state at the start of each entry is recorded in ``batch.initial_states``, from which
    ``replay`` and ``log_probs`` recompute the batch with gradients. Update it with its
    ``state_dict()``, which leaves the state of running episodes alone.

    Args:
        rnn: A one-directional ``LSTM``, ``GRU`` or ``RNN``.
        head: From the rnn's outputs, of shape (rows, features), to a torch distribution.
        encoder: From a batch of observations, as tensors, to shape (rows, features). By default
            observations are flattened and joined.
        feed_back: The env's action space (Discrete or Box), to add the previous action (one-hot,
            or flattened) and then the previous reward to the rnn's input. Both start at zero.
    """

    def __init__(
        self,
        rnn: nn.RNNBase,
        head: Callable[[Tensor], Distribution],
        encoder: Callable[[Any], Tensor] | None = None,
        *,
        feed_back: Space[Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(rnn, nn.RNNBase) or rnn.bidirectional:
            raise TypeError(f"rnn must be a one-directional LSTM, GRU or RNN, not {rnn!r}.")
        if not isinstance(feed_back, spaces.Discrete | spaces.Box | None):
            raise TypeError(f"feed_back must be a Discrete or Box action space, not {feed_back!r}.")
        self.rnn, self.head, self.encoder = rnn, head, encoder
        self._feed_back = feed_back
        self._shapes = {"h": (rnn.num_layers, rnn.proj_size or rnn.hidden_size)}
        if isinstance(rnn, nn.LSTM):
            self._shapes["c"] = rnn.num_layers, rnn.hidden_size
        if feed_back is not None:
            self._shapes["feedback"] = 1, spaces.flatdim(feed_back) + 1
        self._state: dict[str, Tensor] = {}  # rows first

    def reset(self, do_resets: Array | None = None) -> None:
        """Zero the state of the marked rows. The mask's length sets the number of rows."""
        mask = torch.as_tensor(np.array([True] if do_resets is None else do_resets, bool))
        if mask.all() or len(mask) != len(self._state.get("h", ())):
            weight = next(self.rnn.parameters())
            self._state = {k: weight.new_zeros(len(mask), *s) for k, s in self._shapes.items()}
        else:
            for values in self._state.values():
                values[mask] = 0

    @torch.no_grad()
    def get_actions(self, observations: Nest) -> tuple[Array, dict[str, Array]]:
        inputs = self._encode(observations)
        if len(inputs) != len(self._state.get("h", ())):
            raise ValueError(f"Call reset with a mask of {len(inputs)} rows before acting on them.")
        if self._feed_back is not None:
            inputs = torch.cat([inputs, self._state["feedback"][:, 0]], dim=1)
        outputs, state = self._run(inputs[:, None], self._state)
        self._state.update(state)
        distribution = self._distribution(outputs[:, 0], observations)
        actions = distribution.sample()
        log_prob = _log_prob(distribution, actions)
        return to_numpy(actions), {"log_prob": to_numpy(log_prob)}

    def observe(self, actions: Array, rewards: Array) -> None:
        if self._feed_back is not None:
            self._state["feedback"] = self._feedback(actions, rewards)[:, None]

    def get_row_states(self) -> dict[str, Tensor]:
        return self._state

    def set_row_states(self, states: Mapping[str, Array]) -> None:
        self._state = as_tensors({key: states[key] for key in self._shapes}, self.rnn)

    def replay(self, batch: EpisodeBatch) -> Distribution:
        """The distribution at each of the batch's steps, under the current parameters."""
        if not self._shapes.keys() <= batch.initial_states.keys():
            raise ValueError("The batch was not collected by this policy: it lacks its states.")
        state = as_tensors({key: batch.initial_states[key] for key in self._shapes}, self.rnn)
        inputs = self._encode(batch.observations)
        if self._feed_back is not None:
            feedback = self._feedback(batch.actions, batch.rewards).roll(1, dims=0)
            feedback[entries.first_rows(batch.lengths)] = state["feedback"][:, 0]
            inputs = torch.cat([inputs, feedback], dim=1)
        lengths = torch.as_tensor(batch.lengths, device=inputs.device)
        is_step = torch.arange(int(lengths.max()), device=inputs.device) < lengths[:, None]
        padded = inputs.new_zeros(*is_step.shape, inputs.shape[1])
        padded[is_step] = inputs
        return self._distribution(self._run(padded, state)[0][is_step], batch.observations)

    def log_probs(self, batch: EpisodeBatch) -> Tensor:
        """The log-probability of each of the batch's actions, under the current parameters."""
        binary = isinstance(batch.env_spec.action_space, spaces.MultiBinary)
        actions = batch.actions.astype(float) if binary else batch.actions
        return _log_prob(self.replay(batch), as_tensors(actions, self.rnn))

    def _distribution(self, features: Tensor, observations: Nest) -> Distribution:
        distribution = self.head(features)
        if not isinstance(observations, dict) or "action_mask" not in observations:
            return distribution
        if not isinstance(distribution, Categorical):
            raise TypeError("An action_mask needs a head that gives a Categorical.")
        illegal = as_tensors(observations["action_mask"], self.rnn) == 0
        logits = distribution.logits
        masked = logits.masked_fill(illegal, torch.finfo(logits.dtype).min)
        return Categorical(logits=masked)

    def _encode(self, observations: Nest) -> Tensor:
        tensors = as_tensors(observations, self.rnn)
        if self.encoder is not None:
            return self.encoder(tensors)
        dtype = next(self.rnn.parameters()).dtype
        parts: Any = leaves(tensors)
        return torch.cat([part.reshape(len(part), -1).to(dtype) for part in parts], dim=1)

    def _feedback(self, actions: Array, rewards: Array) -> Tensor:
        space = self._feed_back
        if isinstance(space, spaces.Discrete):
            actions = actions[:, None] == np.arange(space.start, space.start + space.n)
        joined = np.column_stack([actions.reshape(len(actions), -1), rewards]).astype(np.float64)
        feedback: Tensor = as_tensors(joined, self.rnn)
        return feedback

    def _run(self, inputs: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Run the rnn on (rows, time, features), whichever order it takes them in."""
        keys = ("h", "c") if "c" in self._shapes else ("h",)
        hidden = tuple(state[key].transpose(0, 1).contiguous() for key in keys)
        time_axis = 1 if self.rnn.batch_first else 0
        outputs, last = self.rnn(
            inputs.movedim(1, time_axis), hidden if len(keys) > 1 else hidden[0]
        )
        last = last if len(keys) > 1 else (last,)
        new_state = {key: values.transpose(0, 1) for key, values in zip(keys, last, strict=True)}
        return outputs.movedim(time_axis, 1), new_state


def _log_prob(distribution: Distribution, actions: Tensor) -> Tensor:
    """One number per row, also for a Normal that treats each dimension as its own event."""
    log_prob: Tensor = distribution.log_prob(actions)
    return log_prob.reshape(len(actions), -1).sum(dim=1)
