"""Ready-made pieces for torch policies: recurrence, and looking inside."""

try:
    from mpsampler.integrations.torch.activations import mask_activations, record_activations
    from mpsampler.integrations.torch.recurrent import RecurrentPolicy
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError(
        'mpsampler.integrations.torch needs torch. In a checkout, run: pip install ".[torch]"'
    ) from None

__all__ = ["RecurrentPolicy", "mask_activations", "record_activations"]
