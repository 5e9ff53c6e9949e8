"""What every built-in policy is made of: encoders, masks, distributions, layers and memory.

Only ``distributions``, ``layers``, ``memory`` and ``numpy_forward`` need torch.
"""

__all__: list[str] = []
