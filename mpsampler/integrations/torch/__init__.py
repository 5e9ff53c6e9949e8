"""Ready-made torch policies, a way to look inside them, and batches in TorchRL's layout."""

try:
    from mpsampler.integrations.torch.activations import mask_activations, record_activations
    from mpsampler.integrations.torch.actor_critic import ActorCriticPolicy
    from mpsampler.integrations.torch.recurrent import RecurrentPolicy
    from mpsampler.integrations.torch.tensordicts import to_tensordict
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError(
        'mpsampler.integrations.torch needs torch. In a checkout, run: pip install ".[torch]"'
    ) from None

__all__ = [
    "ActorCriticPolicy",
    "RecurrentPolicy",
    "mask_activations",
    "record_activations",
    "to_tensordict",
]
