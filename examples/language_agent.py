"""GRPO teaches a small language model to use a slow tool.

python examples/language_agent.py --steps 25000

The model is asked for someone's colour, which changes with every question. At first it guesses, or
looks up anybody. It learns to look up the right name, and then to answer.
"""

import argparse
import asyncio

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import mpsampler

NAMES, COLOURS = ["ann", "bo", "cy"], ["red", "green", "blue", "grey"]
WORDS = [".", "?", "colour", "of", "look", "up", "say", "is", "pardon", *NAMES, *COLOURS]
END, LONGEST_REPLY, MOST_TURNS = WORDS.index("."), 4, 3

N_WORKERS, PROMPTS, GROUP_SIZE = 2, 16, 8
EPOCHS, LEARNING_RATE, CLIP, ENTROPY = 2, 3e-3, 0.2, 0.02


class Directory(gymnasium.Env):
    """Observes the whole conversation so far. The seed of a reset decides the question."""

    observation_space = action_space = gymnasium.spaces.Text(
        200, charset="abcdefghijklmnopqrstuvwxyz .?"
    )

    async def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.colours = {name: self.np_random.choice(COLOURS) for name in NAMES}
        self.name = self.np_random.choice(NAMES)
        self.conversation = f"colour of {self.name} ?"
        return self.conversation, {}

    async def step(self, reply):
        self.conversation += f" {reply}"
        match reply.split():
            case ["say", colour, "."]:
                return self.conversation, float(colour == self.colours[self.name]), True, False, {}
            case ["look", "up", name, "."] if name in NAMES:
                await asyncio.sleep(self.np_random.exponential(0.01))  # a remote service
                self.conversation += f" {name} is {self.colours[name]} ?"
            case _:
                self.conversation += " pardon ?"
        return self.conversation, 0.0, False, False, {}


def encode(text):
    return torch.tensor([WORDS.index(word) for word in text.split()])


class LanguageModel(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), width)
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, len(WORDS))

    def read(self, texts):
        """The state after each text."""
        tokens = [encode(text) for text in texts]
        states, _ = self.rnn(self.embedding(pad_sequence(tokens, batch_first=True)))
        return states[range(len(texts)), [len(own) - 1 for own in tokens]]

    def forward(self, texts, replies):
        """The distribution of each token of the replies, which are padded."""
        first = self.read(texts)
        later, _ = self.rnn(self.embedding(replies[:, :-1]), first[None])
        logits = self.head(torch.cat([first[:, None], later], 1))
        return torch.distributions.Categorical(logits=logits)

    @torch.no_grad()
    def get_actions(self, texts):
        state, tokens, log_probs = self.read(texts), [], []
        for _ in range(LONGEST_REPLY):
            logits = self.head(state).log_softmax(1)
            tokens.append(token := torch.multinomial(logits.exp(), 1))
            log_probs.append(logits.gather(1, token))
            state = self.rnn(self.embedding(token), state[None])[1][0]
        tokens, log_probs = torch.cat(tokens, 1).tolist(), torch.cat(log_probs, 1).tolist()
        tokens = [own[: own.index(END) + 1] if END in own else own for own in tokens]
        log_probs = [own[: len(kept)] for own, kept in zip(log_probs, tokens, strict=True)]
        replies = [" ".join(WORDS[token] for token in own) for own in tokens]
        return replies, {"tokens": tokens, "log_probs": log_probs}


def padded(rows):
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)


def pretrain(model, rng):
    """Stands in for a pretrained model. It can read a result, but does not know what to look up."""

    def example():
        asked, other, colour = *rng.choice(NAMES, 2), rng.choice(COLOURS)
        result = f" look up {other} . {other} is {colour} ?" * rng.integers(2)
        reply = rng.choice([f"look up {rng.choice(NAMES)} .", f"say {colour} ."])
        return f"colour of {asked} ?{result}", encode(reply)

    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(100):
        texts, replies = zip(*(example() for _ in range(64)), strict=True)
        tokens = padded(replies)
        optimiser.zero_grad()
        (-model(texts, tokens).log_prob(tokens).mean()).backward()
        optimiser.step()


def update(model, optimiser, batch):
    """Each episode's advantage is its return, compared with those of the same prompt."""
    returns = batch.returns().reshape(PROMPTS, GROUP_SIZE)
    scores = (returns - returns.mean(1, keepdims=True)) / (returns.std(1, keepdims=True) + 1e-6)
    advantages = torch.tensor(np.repeat(scores.ravel(), batch.lengths))[:, None]
    tokens, old_log_probs = (padded(batch.agent_infos[key]) for key in ("tokens", "log_probs"))
    is_token = padded(np.ones(len(row), bool) for row in batch.agent_infos["tokens"])

    for _ in range(EPOCHS):
        distribution = model(batch.observations, tokens)
        ratios = (distribution.log_prob(tokens) - old_log_probs).exp()
        gain = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        optimiser.zero_grad()
        (-(gain + ENTROPY * distribution.entropy())[is_token].mean()).backward()
        optimiser.step()


def train(total_steps, seed=0):
    torch.manual_seed(seed)
    rng, model = np.random.default_rng(seed), LanguageModel()
    pretrain(model, rng)
    optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    n_episodes = PROMPTS * GROUP_SIZE

    with mpsampler.MultiprocessingSampler(
        model,
        Directory,
        n_workers=N_WORKERS,
        n_envs=n_episodes // N_WORKERS,
        max_episode_length=MOST_TURNS,
        concurrent_envs=True,
        inference="parent",  # the model that learns also acts, so no weights are sent
        step_timeout=30,
    ) as sampler:
        while (steps := sampler.total_env_steps) < total_steps:
            prompts = np.repeat(rng.integers(2**31, size=PROMPTS), GROUP_SIZE)
            batch = sampler.obtain_episodes(n_episodes, seed=steps, reset_seeds=prompts)
            update(model, optimiser, batch)
            print(f"steps {sampler.total_env_steps}, mean return {batch.returns().mean():.2f}")
    print(batch.last_observations[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=25_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the model is small
    train(args.steps, args.seed)
