"""An LSTM or GRU policy that keeps its state by row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Distribution

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import to_numpy
from mpsampler.data.nest import Array, Nest, leaves
from mpsampler.integrations.torch.actor_critic import Evaluation, one_each
from mpsampler.networks import memory
from mpsampler.networks.actions import refuse_nan
from mpsampler.networks.distributions import masked
from mpsampler.networks.masks import mask_of
from mpsampler.policies.interface import as_tensors


class RecurrentPolicy(nn.Module):
    """Samples actions from ``head(rnn(encoder(observation)))``, and reports ``log_prob``.

    Its state at the start of each entry is recorded in ``batch.initial_states``, from which
    ``replay``, ``log_probs``, ``values`` and ``evaluate`` recompute the batch with gradients.
    Update it with its ``state_dict()``, which leaves the state of running episodes alone.

    A Dict observation's ``action_mask`` is applied to the head's ``Categorical``, which may be
    inside an ``Independent``.

    Args:
        rnn: A one-directional ``LSTM``, ``GRU`` or ``RNN``.
        head: From the rnn's outputs, of shape (rows, features), to a torch distribution.
        encoder: From a batch of observations, as tensors, to shape (rows, features). By default
            observations are flattened and joined.
        feed_back: The env's action space (Discrete or Box), to add the previous action (one-hot,
            or flattened) and then the previous reward to the rnn's input. Both start at zero.
        value_head: From the rnn's outputs to one value for each row. With it, the policy also
            reports ``value``.
    """

    def __init__(
        self,
        rnn: nn.RNNBase,
        head: Callable[[Tensor], Distribution],
        encoder: Callable[[Any], Tensor] | None = None,
        *,
        feed_back: Space[Any] | None = None,
        value_head: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(rnn, nn.RNNBase) or rnn.bidirectional:
            raise TypeError(f"rnn must be a one-directional LSTM, GRU or RNN, not {rnn!r}.")
        if not isinstance(feed_back, spaces.Discrete | spaces.Box | None):
            raise TypeError(f"feed_back must be a Discrete or Box action space, not {feed_back!r}.")
        self.rnn, self.head, self.encoder, self.value_head = rnn, head, encoder, value_head
        self._feed_back = feed_back
        self._shapes = {"h": (rnn.num_layers, rnn.proj_size or rnn.hidden_size)}
        if isinstance(rnn, nn.LSTM):
            self._shapes["c"] = rnn.num_layers, rnn.hidden_size
        if feed_back is not None:
            self._shapes["feedback"] = 1, spaces.flatdim(feed_back) + 1
        self._state: dict[str, Tensor] = {}  # rows first

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "value_head" not in state["_modules"]:  # as in a pickle from version 0.1
            state.setdefault("value_head", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.rnn.flatten_parameters()  # cuDNN wants one block, which a copy does not keep

    def reset(self, do_resets: Array | None = None) -> None:
        """Zero the state of the marked rows. The mask's length sets the number of rows."""
        mask = torch.from_numpy(np.array([True] if do_resets is None else do_resets, bool))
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
        outputs, state = memory.run(self.rnn, inputs[:, None], self._hidden(self._state))
        refuse_nan(outputs.sum().item())
        self._state.update(zip("hc", state, strict=False))
        distribution = self._distribution(outputs[:, 0], observations)
        actions = distribution.sample()
        infos = {"log_prob": to_numpy(_log_prob(distribution, actions))}
        if self.value_head is not None:
            infos["value"] = to_numpy(self._values(outputs[:, 0]))
        return to_numpy(actions), infos

    def observe(self, actions: Array, rewards: Array) -> None:
        if self._feed_back is not None:
            self._state["feedback"] = self._feedback(actions, rewards)[:, None]

    def get_row_states(self) -> dict[str, Tensor]:
        return self._state

    def set_row_states(self, states: Mapping[str, Array]) -> None:
        self._state = as_tensors({key: states[key] for key in self._shapes}, self.rnn)

    def replay(self, batch: EpisodeBatch) -> Distribution:
        """The distribution at each of the batch's steps, under the current parameters."""
        return self._distribution(self._features(batch), batch.observations)

    def log_probs(self, batch: EpisodeBatch) -> Tensor:
        """The log-probability of each of the batch's actions, under the current parameters."""
        return _log_prob(self.replay(batch), self._actions(batch))

    def values(self, batch: EpisodeBatch) -> Tensor:
        """The value at each of the batch's steps, under the current parameters."""
        return self._values(self._features(batch))

    def last_values(self, batch: EpisodeBatch) -> Tensor:
        """The value of each of ``last_observations``, given all that its entry has seen."""
        lasts = entries.last_rows(batch.lengths + 1)
        return self._values(self._features(batch, with_last=True)[lasts])

    def evaluate(self, batch: EpisodeBatch) -> Evaluation:
        """The values, log-probabilities and entropies of the batch's steps, from one pass."""
        features = self._features(batch)
        distribution = self._distribution(features, batch.observations)
        return Evaluation(
            None if self.value_head is None else self._values(features),
            _log_prob(distribution, self._actions(batch)),
            distribution.entropy().reshape(len(features), -1).sum(dim=1),
        )

    def _features(self, batch: EpisodeBatch, *, with_last: bool = False) -> Tensor:
        """The rnn's output at each step, and perhaps also after each entry's last."""
        if not self._shapes.keys() <= batch.initial_states.keys():
            raise ValueError("The batch was not collected by this policy: it lacks its states.")
        state = as_tensors({key: batch.initial_states[key] for key in self._shapes}, self.rnn)
        inputs, lengths = self._encode(batch.observations), batch.lengths + with_last
        positions = entries.offsets(lengths)
        is_step = positions < np.repeat(batch.lengths, lengths)
        if with_last:
            inputs = _interleave(is_step, inputs, self._encode(batch.last_observations))
        if self._feed_back is not None:
            feedback = self._feedback(batch.actions, batch.rewards)
            if not with_last:
                feedback = feedback[torch.from_numpy(np.roll(positions, -1) > 0)]
            inputs = torch.cat(
                [inputs, _interleave(positions > 0, feedback, state["feedback"][:, 0])], dim=1
            )
        places = torch.as_tensor(positions, device=inputs.device)
        return memory.unroll(self.rnn, inputs, places, self._hidden(state))

    def _actions(self, batch: EpisodeBatch) -> Tensor:
        binary = isinstance(batch.env_spec.action_space, spaces.MultiBinary)
        actions: Tensor = as_tensors(
            batch.actions.astype(float) if binary else batch.actions, self.rnn
        )
        return actions

    def _values(self, features: Tensor) -> Tensor:
        if self.value_head is None:
            raise TypeError("This RecurrentPolicy has no value_head, so it has no values.")
        return one_each(self.value_head(features), len(features))

    def _distribution(self, features: Tensor, observations: Nest) -> Distribution:
        distribution, masks = self.head(features), mask_of(observations)
        return distribution if masks is None else masked(distribution, masks)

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

    @staticmethod
    def _hidden(state: Mapping[str, Tensor]) -> list[Tensor]:
        return [state[key] for key in "hc" if key in state]


def _interleave(is_first: Array, first: Tensor, second: Tensor) -> Tensor:
    """The rows of ``first`` where ``is_first``, and those of ``second`` elsewhere."""
    order = np.argsort(np.argsort(~is_first, kind="stable"))
    return torch.cat([first, second])[torch.as_tensor(order, device=first.device)]


def _log_prob(distribution: Distribution, actions: Tensor) -> Tensor:
    """One number per row, also for a Normal that treats each dimension as its own event."""
    log_prob: Tensor = distribution.log_prob(actions)
    return log_prob.reshape(len(actions), -1).sum(dim=1)
