"""Apart from the other doubles, so that only the workers that need torch import it."""

import torch
from torch import nn


class Noisy(nn.Module):
    """``squash`` runs twice in a step, and ``critic`` never."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.hidden, self.head, self.critic = nn.Linear(3, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        self.squash = nn.Tanh()

    def forward(self, observations):
        mean = self.squash(self.head(self.squash(self.hidden(observations))))
        return mean + torch.randn_like(mean)
