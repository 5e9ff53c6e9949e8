"""Envs that wait: for uneven times, for each other, or for ever."""

import asyncio
import os
import random
import sqlite3
import threading
import time
from pathlib import Path

from tests.doubles import CodedEnv


def jitter():
    return random.SystemRandom().choice([0, 0, 0.0005, 0.003])


class Uneven(CodedEnv):
    def reset(self, **kwargs):
        time.sleep(jitter())
        return super().reset(**kwargs)

    def step(self, action):
        time.sleep(jitter())
        return super().step(action)


class AsyncUneven(CodedEnv):
    """All of these return the same array."""

    shared = None

    async def reset(self, **kwargs):
        await asyncio.sleep(jitter())
        return super().reset(**kwargs)

    async def step(self, action):
        await asyncio.sleep(jitter())
        return super().step(action)

    def observe(self, action):
        if AsyncUneven.shared is None:
            AsyncUneven.shared = super().observe(action)
        self.shared[:] = super().observe(action)
        return self.shared


def until(condition):
    """The pauses to take until the condition holds."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        yield 0.002


class Scripted(CodedEnv):
    """Leaves a file ``NAME-MOVE`` as it starts each reset or step, which are its moves from 0.

    ``needs`` gives for some moves the files to wait for, or an exception to raise.
    """

    def __init__(self, name, needs=(), length=3, folder=None):
        super().__init__(length, length)
        self.name, self.needs, self.moves = name, dict(needs), 0
        self.folder = folder or Path.cwd()

    def pauses(self):
        (self.folder / f"{self.name}-{self.moves}").touch()
        need, self.moves = self.needs.get(self.moves, []), self.moves + 1
        if isinstance(need, BaseException):
            raise need
        return until(lambda: all((self.folder / name).exists() for name in need))

    def wait_for_files(self):
        for seconds in self.pauses():
            time.sleep(seconds)

    def reset(self, **kwargs):
        self.wait_for_files()
        return super().reset(**kwargs)

    def step(self, action):
        self.wait_for_files()
        return super().step(action)

    def close(self):
        (self.folder / f"{self.name}-closed").touch()


class AsyncScripted(Scripted):
    async def wait_for_files(self):
        for seconds in self.pauses():
            await asyncio.sleep(seconds)

    async def reset(self, **kwargs):
        await self.wait_for_files()
        return CodedEnv.reset(self, **kwargs)

    async def step(self, action):
        await self.wait_for_files()
        return CodedEnv.step(self, action)

    async def close(self):
        await asyncio.sleep(0)
        super().close()


class Bound(CodedEnv):
    """sqlite refuses to be used from any thread but the one that has opened it."""

    def __init__(self):
        super().__init__()
        self.database = sqlite3.connect(":memory:")

    @property
    def level(self):
        return self.database.execute("pragma user_version").fetchone()[0]

    @level.setter
    def level(self, value):
        self.database.execute(f"pragma user_version = {value}")

    def set_task(self, task):
        self.level = task

    def step(self, action):
        self.level += 1
        return super().step(action)

    def close(self):
        self.database.close()
        Path(f"closed-{os.getpid()}-{id(self)}").touch()


class AsyncBound(AsyncUneven):
    """Like a client that must be used and closed by the task that has opened it."""

    owner = None

    async def check(self):
        self.owner = self.owner or asyncio.current_task()
        assert self.owner is asyncio.current_task()
        return threading.get_ident()

    async def set_task(self, task):
        await self.check()
        self.task = task

    async def step(self, action):
        await self.check()
        return await super().step(action)

    async def close(self):
        await self.check()
        Path(f"closed-{os.getpid()}-{id(self)}").touch()
