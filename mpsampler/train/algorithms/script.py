"""A user's function, run as a trainer."""

import logging
import pkgutil
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from gymnasium import spaces

from mpsampler import EnvSpec
from mpsampler.envs.modules import import_named
from mpsampler.ipc.threads import next_from
from mpsampler.train.config.files import check_size, merge
from mpsampler.train.config.keys import ConfigError, Rule, checked, whole
from mpsampler.train.envs import TrainingEnv
from mpsampler.train.trainer import Trainer

_log = logging.getLogger("mpsampler")

_SECONDS_TO_STOP = 5.0
_ANYTHING = Rule("anything", lambda value: True)


class _Stopped(BaseException):
    """Unwinds the function. It is no ``Exception``, so that the function lets it pass."""


class Reporter:
    """Call it with an iteration's result as keywords. It returns when the next one is asked for.

    Attributes:
        trainer: For a function that samples from the config's env, or sets the policy's weights.
    """

    def __init__(self, trainer: Trainer, state: dict[str, Any]) -> None:
        self.trainer, self._state = trainer, state
        self._results: queue.SimpleQueue[dict[str, Any] | BaseException | None]
        self._results = queue.SimpleQueue()
        self._wanted = threading.Semaphore(0)
        self._stopped = False

    @property
    def state(self) -> dict[str, Any]:
        """A dict that checkpoints keep. After a restore, the function starts again with it."""
        return self._state

    def __call__(self, **result: Any) -> None:
        if not self._stopped:
            self._results.put(merge(result, {}))
            self._wanted.acquire()
        if self._stopped:
            raise _Stopped


class ScriptTrainer(Trainer):
    """Runs ``config["function"](config, reporter)``; each ``reporter(**result)`` is an iteration.

    The function runs in a thread, and only during ``train``, which raises its exceptions. When
    it returns, ``train`` repeats its last result with ``done`` set, and the command stops. ``stop``
    ends it by raising from ``reporter``, so its ``finally`` blocks run.

    The config may have any other keys, and needs no env. In a file, write the function as
    ``"module:name"``. With an env, ``reporter.trainer`` has a small numpy policy for it, which is
    what is evaluated and rolled out.
    """

    name = "script"
    default_config: ClassVar[dict[str, Any]] = {"function": None}
    _rules: ClassVar[dict[str, Rule]] = {
        "function": Rule(
            "a function of config and reporter, or 'module:function'",
            lambda value: callable(value) or (isinstance(value, str) and ":" in value),
        ),
        "lr": _ANYTHING,
        "gamma": _ANYTHING,
    }
    _live_keys = ("lr", "gamma")

    def setup(self) -> None:
        self._function = _find(self.config["function"])
        self._state: dict[str, Any] = {}
        self._running: tuple[threading.Thread, Reporter] | None = None
        self._last: dict[str, Any] = {}
        self._waiting = self._ended = False

    def training_step(self) -> dict[str, Any]:
        if self._ended:
            raise RuntimeError("The script's function has ended, so it cannot train any further.")
        if self._running is None:
            self._running = self._start()
        elif not self._waiting:  # an interrupted call has asked for this iteration already
            self._running[1]._wanted.release()
        self._waiting = True
        result = next_from(self._running[1]._results)
        self._waiting = False
        if not isinstance(result, dict):
            self._ended = True
            if result is not None:
                raise result
            self._counters["training_iteration"] -= 1  # returning is not an iteration
            return {**self._last, "done": True}
        for total in "timesteps_total", "episodes_total":
            this = total.replace("total", "this_iter")
            self._counters[total] += checked(this, result.pop(this, 0), whole(0))
            if total in result:
                self._counters[total] = checked(total, result.pop(total), whole(0))
        self._last = result
        return {"done": False, **result}

    def cleanup(self) -> None:
        if self._running is not None:
            (thread, reporter), self._running = self._running, None
            reporter._stopped = True
            reporter._wanted.release()
            if thread is not threading.current_thread():
                thread.join(_SECONDS_TO_STOP)
                if thread.is_alive():
                    _log.warning("The script is busy, and will end when it next reports.")
        self._waiting = self._ended = False

    def get_state(self) -> dict[str, Any]:
        return {"state": self._state}

    def set_state(self, state: dict[str, Any]) -> None:
        self._state = state["state"]

    @classmethod
    def _translate(cls, given: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
        return dict(given)

    @classmethod
    def _resolve(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        check_size(given)
        known = {key: value for key, value in given.items() if key in cls.default_config}
        return merge(given, {}) | super()._resolve(known)

    def _prepare_env(self, env: Any) -> TrainingEnv:
        if env is None and self.config["observation_space"] is None:
            nothing: Any = spaces.Discrete(1)
            return TrainingEnv(None, None, None, {None: EnvSpec(nothing, nothing)})
        return super()._prepare_env(env)

    def _start(self) -> tuple[threading.Thread, Reporter]:
        reporter = Reporter(self, self._state)

        def run() -> None:
            try:
                self._function(self.config, reporter)
            except BaseException as error:  # train() raises it
                reporter._results.put(error)
            else:
                reporter._results.put(None)

        thread = threading.Thread(target=run, name="mpsampler script", daemon=True)
        thread.start()
        return thread, reporter


def _find(function: Any) -> Callable[[dict[str, Any], Reporter], Any]:
    if isinstance(function, str):
        try:
            import_named(function.partition(":")[0])
            function = pkgutil.resolve_name(function)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"The config key 'function' is {function!r}: {error}.") from None
    if not callable(function):
        raise ConfigError(f"The config key 'function' names {function!r}, which is no function.")
    found: Callable[[dict[str, Any], Reporter], Any] = function
    return found
