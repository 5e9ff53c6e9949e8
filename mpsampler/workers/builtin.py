"""The built-in workers: different choices of quota for the same stepper."""

from collections.abc import Callable
from typing import Any

from mpsampler.data.arguments import optional_limit, whole_number
from mpsampler.envs.adapters.pettingzoo import PettingZooEnvs
from mpsampler.envs.recording import Recording
from mpsampler.envs.updates import EnvUpdate
from mpsampler.policies.interface import check_agent, is_parameters
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.protocol import Quota
from mpsampler.workers.driver import BuiltinDriver
from mpsampler.workers.multi_agent.stepper import MultiAgentStepper
from mpsampler.workers.stepper import Stepper
from mpsampler.workers.worker import Worker


class SteppingWorker(Worker):
    """What the built-in workers have in common.

    Args:
        record_frames: Whether to put the rendered frame of each step's observation in
            ``env_infos["frame"]``.
        record_state: Called with the env before each step, for ``env_infos["state"]``.
    """

    #: The steps per env in a fragment are a multiple of this. None for whole episodes.
    timesteps_per_call: int | None = None

    def __init__(
        self,
        *,
        seed: int = 0,
        max_episode_length: int | None = None,
        worker_number: int = 0,
        n_envs: int | None = None,
        record_frames: bool = False,
        record_state: Callable[[Any], Any] | None = None,
    ) -> None:
        limit = optional_limit("max_episode_length", max_episode_length)
        if record_state is not None and not callable(record_state):
            raise TypeError(f"record_state must be a function of the env, not {record_state!r}.")
        super().__init__(seed=seed, max_episode_length=limit, worker_number=worker_number)
        recording = Recording(bool(record_frames), record_state)
        n_envs, context = optional_limit("n_envs", n_envs), WorkerContext(worker_number)
        self._driver = BuiltinDriver(self, seed, n_envs, limit, recording, context)
        built_in = SteppingWorker.update_env, MultiAgentWorker.update_env
        self._driver.updates_envs_itself = type(self).update_env in built_in

    def _reconfigure(
        self, *, seed: int, max_episode_length: int | None, recording: Recording
    ) -> None:
        """Close the env, and take these settings for the next one. The agent stays."""
        self._driver.close_envs()
        self._driver.configure(seed, None, max_episode_length, recording)

    @property
    def agent(self) -> Any:
        """The current policy."""
        return self._driver.agent

    @agent.setter
    def agent(self, agent: Any) -> None:
        self._driver.replace_agent(agent)

    @property
    def envs(self) -> tuple[Any, ...]:
        """The worker's envs, or its one vector env."""
        return tuple(self._driver.builder.envs)

    @property
    def env(self) -> Any:
        """The first of ``envs``. Assigning to it does not close the env that it replaces."""
        return next(iter(self._driver.builder.envs), None)

    @env.setter
    def env(self, env: Any) -> None:
        others = [None] * (len(self._driver.builder.envs) - 1)
        self._driver.take_envs([_Swap(env), *others] if others else _Swap(env))

    def update_agent(self, agent_update: Any) -> None:
        """Take parameters (a dict, tuple or array) or a new policy. None changes nothing."""
        if is_parameters(agent_update):
            self._driver.set_parameters(agent_update)
        elif agent_update is not None:
            check_agent(agent_update)
            self.agent = agent_update

    def update_env(self, env_update: Any) -> None:
        """Take an env in any form that a sampler does, or a list with one for each env.

        Running episodes are abandoned, except by a ``SetAttrUpdate``. None changes nothing.
        """
        if env_update is not None:
            self._driver.take_envs(env_update)

    def start_episode(self) -> None:
        """Begin a rollout, and reset the envs that need it."""
        self._driver.begin(self._driver.quota or self._own_quota())
        self._own_stepper().reset_due_envs()

    def step_episode(self) -> bool:
        """Step each running env once. Returns True when the rollout is complete."""
        stepper = self._own_stepper()
        stepper.run(ticks=1)
        return stepper.finished

    def collect_episode(self) -> Any:
        """The steps since ``start_episode``, as an ``EpisodeBatch`` or a ``MultiAgentBatch``."""
        batch = self._driver.collected = self._own_stepper().collect()
        return batch

    def rollout(self) -> Any:
        """One episode from each env that has work, or one fragment from each env."""
        self.start_episode()
        while not self.step_episode():
            pass
        return self.collect_episode()

    def shutdown(self) -> None:
        """Close the envs."""
        self._driver.close_envs()

    def _own_stepper(self) -> Stepper | MultiAgentStepper:
        stepper = self._driver.stepper
        assert isinstance(stepper, Stepper | MultiAgentStepper)  # only a sampler drives others
        return stepper

    def _own_quota(self) -> Quota:
        n, multiple = self._driver.stepper.envs.n, self._driver.fragment_multiple()
        return Quota("fragment", (multiple,) * n) if multiple else Quota("episodes", (1,) * n)


class _Swap(EnvUpdate):
    def __init__(self, env: Any) -> None:
        self.env = env

    def __call__(self, old_env: Any = None) -> Any:
        return self.env


class DefaultWorker(SteppingWorker):
    """Collects whole episodes from one env."""

    def __init__(
        self,
        *,
        seed: int = 0,
        max_episode_length: int | None = None,
        worker_number: int = 0,
        record_frames: bool = False,
        record_state: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(
            seed=seed,
            max_episode_length=max_episode_length,
            worker_number=worker_number,
            record_frames=record_frames,
            record_state=record_state,
        )


class VecWorker(SteppingWorker):
    """Collects whole episodes from ``n_envs`` envs, with one call of the policy per step.

    Without ``n_envs`` it has one env, or as many as its vector env holds.

    These vector envs are refused: EnvPool's dm flavour and its envs with several players, a
    ``batch_size`` below ``num_envs`` in EnvPool or ALE, and a Stable-Baselines3 ``VecEnv``. For
    the others:

    - A wrapper that resets in its own way must say so in its ``metadata["autoreset_mode"]``.
    - ``sampler.call`` gives a result for each env only if the vector env has a ``call`` method.
      Otherwise, and for an attribute that only a wrapper has, it gives one for each vector env.
    - ``SyncVectorEnv`` and ``AsyncVectorEnv`` cast a step's infos to the type of the first env's,
      so 0 and 0.5 become 0 and 0.
    - In ``SAME_STEP`` mode, ``AsyncVectorEnv`` loses the last observation of an env that reuses its
      array, of which the sampler warns. Its envs are in other processes, so they are seeded only
      through ``reset``, and ``SetTaskUpdate`` cannot check their type.
    - In ``SAME_STEP`` mode, ALE gives no info for the last step before a reset. With its
      ``life_loss_info=True``, each life is an episode that starts from the last observation of the
      life before, and no step is left out.
    """


class FragmentWorker(SteppingWorker):
    """Takes equally many steps in each of ``n_envs`` envs; episodes run on from call to call.

    The steps per env in a call are a multiple of ``timesteps_per_call``. The other arguments
    are those of ``VecWorker``.
    """

    def __init__(self, *, timesteps_per_call: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.timesteps_per_call = whole_number("timesteps_per_call", timesteps_per_call)


class MultiAgentWorker(SteppingWorker):
    """Collects from ``n_envs`` PettingZoo envs, with one call of each policy per step.

    It collects whole episodes, or fragments if ``timesteps_per_call`` is given. The other
    arguments are those of ``VecWorker``.

    A policy with ``reset``, ``observe`` or row states has a state for each agent. If it has
    ``get_row_states()`` and ``set_row_states(states)``, the worker loads the acting agents' states
    before each call. For a new agent's state it calls ``reset`` with a mask of one row, which must
    leave the policy with one row. Otherwise each agent gets its own copy of the policy, which is
    slower; set ``stateless = True`` on one that has those methods but no state. Without ``reset``,
    each agent starts from the state that the policy came with.
    """

    def __init__(self, *, timesteps_per_call: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.timesteps_per_call = optional_limit("timesteps_per_call", timesteps_per_call)

    def update_env(self, env_update: Any) -> None:
        super().update_env(env_update)
        if env_update is not None and not isinstance(self._driver.stepper.envs, PettingZooEnvs):
            raise TypeError(f"MultiAgentWorker needs a PettingZoo env, not {self.env}.")
