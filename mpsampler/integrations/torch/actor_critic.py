"""A policy made from the user's own actor and critic."""

import functools
import math
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Distribution

from mpsampler.data.fields import to_numpy
from mpsampler.data.nest import Array, Nest, map_nest
from mpsampler.networks.actions import ActionCoder, coder_for_logits, refuse_nan, start_of
from mpsampler.networks.distributions import Composite, TorchNoise, checked_sample, distribution
from mpsampler.networks.masks import MASK
from mpsampler.networks.numpy_forward import NumpyForward, is_unmodified, torch_is_unmodified
from mpsampler.networks.spaces import nested

ValuesT = TypeVar("ValuesT", Array, Tensor)

_NOISE = TorchNoise()


class Evaluation(NamedTuple):
    """One number for each step. ``values`` is None if the policy has no critic."""

    values: Tensor | None
    log_probs: Tensor
    entropies: Tensor


class ActorCriticPolicy(nn.Module):
    """Samples actions from an actor's logits, or around its means.

    It reports ``log_prob`` and, with a critic, ``value`` in a batch's ``agent_infos``. Its
    ``state_dict()`` is a valid ``agent_update``.

    The modules get observations on their own device and in the dtype of their weights, images
    included. Discrete observations stay integers, as do all of type int32 or int64 if the policy
    has an ``nn.Embedding``. A Dict observation's ``action_mask`` rules actions out, and is not
    passed to the modules. If one other entry remains, they get that tensor instead of a dict.

    On a few rows torch spends more time on overhead than on arithmetic, so the policy acts through
    numpy if both modules have float32 or float64 weights on the CPU, and are made only of
    ``Sequential``, ``Linear``, ``Identity``, a ``Flatten`` at the start, and ``Tanh``, ``ReLU``,
    ``LeakyReLU``, ``ELU``, ``Sigmoid`` or ``SiLU`` after a ``Linear``. The results agree with
    torch's to 1e-5, or to that share of a value above 1. Any other layer, a subclass, a hook or
    pruning makes it run in torch, with no change in what it does.

    Args:
        actor: From a batch of observations to a row for each, in the layout of gymnasium's
            ``flatten``: a logit for each option or bit, and a mean for each element of a Box.
        critic: From a batch of observations to one value for each.
        log_std: For Box actions, the logarithm of the standard deviation: a number, or one for
            each dimension. It is learned, unless it is a ``Parameter`` that needs no gradient.
        action_space: The env's. It can be left out for a Discrete space that starts at 0, and
            for a Box that has the shape of the actor's rows. With it, ``log_std`` starts at 0 by
            default.
        greedy: Whether to take the likeliest action instead of sampling. It is also an attribute,
            but not in the ``state_dict``: after changing it, send the policy itself as the update.
    """

    stateless = True

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None = None,
        log_std: ArrayLike | Tensor | None = None,
        *,
        action_space: Space[Any] | None = None,
        greedy: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(actor, nn.Module) or not isinstance(critic, nn.Module | None):
            raise TypeError(
                "The actor and the critic must be torch modules, not a "
                f"{type(actor).__name__} and a {type(critic).__name__}."
            )
        self.actor, self.critic, self.greedy = actor, critic, greedy
        self._coder = None if action_space is None else ActionCoder(action_space, scaled=False)
        self.log_std: nn.Parameter | None = None
        if self._coder.n_numbers if self._coder else log_std is not None:
            self.log_std = self._as_log_std(log_std)
        elif log_std is not None:
            raise TypeError(f"log_std is for Box actions, but action_space is {action_space}.")
        self._numpy_actor, self._numpy_critic = NumpyForward(), NumpyForward()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (old := state.pop("_actions", None)) is not None:  # a pickle from version 0.1
            space, shape = getattr(old, "_space", None), getattr(old, "_shape", None)
            state["_coder"] = None if shape is None else _coder_for_means(shape, wide=False)
            if space is not None:
                state["_coder"] = ActionCoder(space, scaled=False)
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _as_log_std(self, given: Any) -> nn.Parameter:
        if isinstance(given, nn.Parameter):
            return given
        device, dtype = self._placement()
        values = torch.as_tensor(0.0 if given is None else given, dtype=dtype, device=device)
        if values.ndim == 0 and (coder := self._coder):
            is_box = isinstance(coder.space, spaces.Box)
            values = values.expand(coder.space.shape or () if is_box else (coder.n_numbers,))
        return nn.Parameter(values.detach().clone())

    def forward(self, observations: Nest) -> tuple[Distribution, Tensor | None]:
        """The distribution of actions and the value, for a batch of arrays or tensors.

        Discrete choices count from zero here, whatever the space's ``start``. For a Dict or Tuple
        space, the distribution's ``parts`` has one for each of its parts.
        """
        inputs, masks = _split_mask(observations)
        inputs = self._as_tensors(inputs)
        outputs = _as_output("actor", self.actor(inputs))
        values = None if self.critic is None else one_each(self._run_critic(inputs), len(outputs))
        coder, log_std, device = self._coder_for(outputs), self.log_std, outputs.device
        outputs = outputs.reshape(len(outputs), -1)
        if coder.flat_columns is not None:
            columns = torch.as_tensor(coder.flat_columns, device=device)
            outputs = nn.functional.pad(outputs, (0, 1))[:, columns]
        legal = coder.legal(masks)
        return distribution(
            coder,
            outputs,
            None if legal is None else torch.as_tensor(legal, device=device),
            None
            if log_std is None
            else log_std.to(outputs.dtype).flatten().expand(coder.n_numbers),
        ), values

    def evaluate_actions(self, observations: Nest, actions: Nest) -> Evaluation:
        """The values, the actions' log-probabilities and the entropies, with gradients."""
        whole, values = self(observations)
        device, dtype = self._placement()

        def convert(part: Distribution, own: Array | Tensor, start: Array | None) -> Tensor:
            taken = torch.as_tensor(own, device=_home(own))
            if start is not None:
                taken = taken.long() - torch.as_tensor(start, device=taken.device).long()
            elif taken.is_floating_point():
                taken = taken.to(torch.promote_types(dtype, torch.float32))
            # Left to broadcast, a column of actions would give a square of log-probabilities.
            return taken.to(device).reshape(part.batch_shape + part.event_shape)

        parts = whole.parts if isinstance(whole, Composite) else whole
        taken = map_nest(convert, parts, actions, self._starts())
        return Evaluation(values, whole.log_prob(taken), whole.entropy())

    def predict_values(self, observations: Nest) -> Tensor:
        """The critic's value of each observation, such as a batch's ``last_observations``."""
        values = self._run_critic(self._as_tensors(_split_mask(observations)[0]))
        return one_each(values, len(values))

    def get_actions(self, observations: Nest) -> tuple[Nest, dict[str, Array]]:
        """Actions for a batch of observations, and their ``log_prob`` and ``value``."""
        acted = self._act_in_numpy(observations) or self._act_in_torch(observations)
        actions, log_probs, values = acted
        refuse_nan(log_probs.sum())
        infos = {"log_prob": log_probs}
        if values is not None:
            infos["value"] = values
        return actions, infos

    @torch.no_grad()
    def _act_in_torch(self, observations: Nest) -> tuple[Nest, Array, Array | None]:
        whole, values = self(observations)
        chosen = whole.mode if self.greedy else checked_sample(whole)
        actions = map_nest(
            lambda own, start: to_numpy(own) if start is None else to_numpy(own) + start,
            chosen,
            self._starts(),
        )
        return actions, to_numpy(whole.log_prob(chosen)), to_numpy(values)

    def _act_in_numpy(self, observations: Nest) -> tuple[Nest, Array, Array | None] | None:
        """The same as ``_act_in_torch``, or None if the modules need torch."""
        inputs, masks = _split_mask(observations)
        plain = type(self).forward is ActorCriticPolicy.forward and is_unmodified(self)
        if not (plain and type(inputs) is np.ndarray and torch_is_unmodified()):
            return None
        modules = self._modules  # attribute access on a module takes as long as a small layer
        outputs, values = self._numpy_actor(modules["actor"], inputs), None
        if outputs is None:
            return None
        if (critic := modules.get("critic")) is not None:
            if (values := self._numpy_critic(critic, inputs)) is None:
                return None
            values = one_each(values, len(outputs))
        coder, log_std = self._coder_for(outputs), self._parameters.get("log_std")
        if coder.flat_columns is not None:
            outputs = np.pad(outputs, ((0, 0), (0, 1)))[:, coder.flat_columns]
        legal, spreads = coder.legal(masks), None if log_std is None else to_numpy(log_std).ravel()
        std = 1.0 if spreads is None else np.exp(spreads)
        choices = coder.choose_unchecked(outputs, legal, None if self.greedy else _NOISE, std)
        return coder.assemble(choices), coder.log_probs(outputs, legal, choices, spreads), values

    def _coder_for(self, outputs: Array | Tensor) -> ActionCoder:
        """The action space's, or else the one that the actor's outputs imply. They must fit it."""
        shape, log_std = tuple(outputs.shape), self._parameters.get("log_std")
        coder, width = self._coder, math.prod(shape[1:])
        if coder is None and log_std is not None:
            coder = _coder_for_means(shape[1:], wide=outputs.itemsize == 8)
        elif coder is None:
            if width == 1:
                raise ValueError(
                    "The actor has a single output. For Box actions, give log_std or action_space."
                )
            coder = coder_for_logits(shape[1:])
        if width != coder.flat_size:
            raise ValueError(
                f"The actor's output has shape {shape}, but must have a row of "
                f"{coder.flat_size} logits or means for each observation."
            )
        if log_std is not None and log_std.numel() not in (1, coder.n_numbers):
            raise ValueError(
                f"Actions have {coder.n_numbers} numbers, but log_std has shape "
                f"{tuple(log_std.shape)}."
            )
        return coder

    def _starts(self) -> Nest:
        """What each part of an action counts from, or None if it is taken as it is."""
        if self._coder is None:
            return None
        leaves = (leaf for _, leaf, _ in self._coder.leaves)
        starts = (None if isinstance(leaf, spaces.Box) else start_of(leaf) for leaf in leaves)
        return nested(self._coder.space, starts)

    def _run_critic(self, inputs: Nest) -> Tensor:
        if self.critic is None:
            raise TypeError("This ActorCriticPolicy has no critic, so it has no values.")
        return _as_output("critic", self.critic(inputs))

    def _placement(self) -> tuple[torch.device, torch.dtype]:
        """The device and dtype of the weights."""
        floats = (weight for weight in self.parameters() if weight.is_floating_point())
        weight: Tensor = next(floats, torch.empty(0))
        return weight.device, weight.dtype

    def _as_tensors(self, observations: Nest) -> Nest:
        device, dtype = self._placement()

        def convert(values: Any) -> Tensor:
            tensor = torch.as_tensor(values, device=_home(values))
            indices = tensor.dtype in (torch.int32, torch.int64) and (
                tensor.ndim == 1 or any(isinstance(m, nn.Embedding) for m in self.modules())
            )
            if tensor.dtype == torch.float64:  # which Apple's GPUs lack; bytes move as they are
                tensor = tensor.to(dtype)
            return tensor.to(device) if indices else tensor.to(device).to(dtype)

        return map_nest(convert, observations)


@functools.cache
def _coder_for_means(shape: tuple[int, ...], *, wide: bool) -> ActionCoder:
    space = spaces.Box(-np.inf, np.inf, shape, np.float64 if wide else np.float32)
    return ActionCoder(space, scaled=False)


def _home(values: object) -> torch.device | str:
    """Where values are. torch would otherwise put them on its default device."""
    return values.device if isinstance(values, Tensor) else "cpu"


def _split_mask(observations: Nest) -> tuple[Nest, Nest | None]:
    """What the modules get, and the action masks or None."""
    if not isinstance(observations, dict) or MASK not in observations:
        return observations, None
    others = dict(observations)
    masks = others.pop(MASK)
    return next(iter(others.values())) if len(others) == 1 else others, masks


def _as_output(name: str, output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(f"The {name} must return one tensor, not a {type(output).__name__}.")
    # Half precision is too coarse for probability ratios.
    return output if output.dtype == torch.float64 else output.float()


def one_each(values: ValuesT, n: int) -> ValuesT:
    if values.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"The critic's output has shape {tuple(values.shape)}, but must have one value for "
            f"each of the {n} observations."
        )
    return values.reshape(n)
