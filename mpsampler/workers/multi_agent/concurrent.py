"""Letting the policies act for whichever games are ready, while the others wait."""

from collections import Counter
from collections.abc import Iterable
from time import perf_counter

from mpsampler.data.infos import snapshot
from mpsampler.envs.adapters.pettingzoo import Actions, AgentStep, Move
from mpsampler.envs.threads import EnvThreads
from mpsampler.workers.multi_agent.stepper import MultiAgentStepper


class ConcurrentMultiAgentStepper(MultiAgentStepper):
    """Starts resets and steps on the envs' threads. The base class takes their results."""

    @property
    def _threads(self) -> EnvThreads:
        assert isinstance(self.envs.threads, EnvThreads)
        return self.envs.threads

    def reset_due_envs(self) -> None:
        due = [row for row in self._quota.rows if row not in self._episodes]
        for row in due:
            self._start_reset(row)
        for row in due:
            self._take_reset(row)

    def run(self, ticks: int = -1) -> None:
        if ticks >= 0:  # a subclass may use its envs between two ticks, so these wait for all
            return super().run(ticks)
        ready = [row for row in self._quota.rows if row in self._episodes]
        due = [row for row in self._quota.rows if row not in self._episodes]
        stepping: dict[int, Actions] = {}
        taken = Counter[int]()
        while ready or due or self._threads.calls:
            for row in due:
                self._start_reset(row)
            stepping |= self._act(ready)
            arrivals = self._wait()
            stepped = {row: stepping.pop(row) for row in arrivals if row in stepping}
            ready = [row for row in arrivals if row not in stepped]
            for row in ready:
                self._take_reset(row)
            self._advance(stepped)
            taken.update(stepped.keys())
            busy = [row for row in stepped if self._has_work(row, taken[row])]
            ready += [row for row in busy if row in self._episodes]
            due = [row for row in busy if row not in self._episodes]
            self._check_size(sum(buffer.nbytes for buffer in self._buffers.values()))
        self.finished = True
        return None

    def _wait(self) -> list[int]:
        self._activity, started = "", perf_counter()
        arrivals = self._threads.arrivals()
        self._context.env_seconds += perf_counter() - started
        return arrivals

    def _has_work(self, row: int, steps: int) -> bool:
        """Whether an env goes on that has taken this many steps in the call."""
        tracker = self._quota
        if not tracker.fragment:
            return tracker.remaining[row] > 0
        if tracker.quota.total:
            return not tracker.fragment_is_complete(steps, self._steps)
        return steps < tracker.quota.amounts[row]

    def _start_reset(self, row: int) -> None:
        self._open_episode(row)
        self._threads.start(row, lambda: _copied(self.envs.reset(row)))

    def _act(self, rows: Iterable[int]) -> dict[int, Actions]:
        actions = super()._act(rows)
        for row, own in actions.items():
            self._start_step(row, own)
        return actions

    def _start_step(self, row: int, actions: Actions) -> None:
        def step() -> Move:
            captured, agent_steps = self.envs.step(row, actions, self._recording)
            return captured, _copied(agent_steps)

        self._threads.start(row, step)

    def _reset_env(self, row: int) -> Iterable[AgentStep]:
        agent_steps: list[AgentStep] = self._threads.result(row)
        return agent_steps

    def _step_env(self, row: int, actions: Actions) -> Move:
        move: Move = self._threads.result(row)
        return move


def _copied(agent_steps: Iterable[AgentStep]) -> list[AgentStep]:
    """The env runs on as they are drawn, and may then reuse what it has shown."""
    return [AgentStep(step.agent, *snapshot(step[1:])) for step in agent_steps]
