"""The caller's context: captured once in the pool, and applied in each worker."""

import contextlib
import functools
import multiprocessing
import secrets
import sys
from types import ModuleType
from typing import NamedTuple

from mpsampler.caller import imports, logs, registries, settings, variables
from mpsampler.caller.modes import FRESH_THREAD, torch_modes

# The tokens of the contexts that this process, or one that it is a fork of, captured or applied.
_captured: set[bytes] = set()
_applied: set[bytes] = set()
_for_good = contextlib.ExitStack()


class CallerContext(NamedTuple):
    """All that a fresh interpreter lacks of its caller's state. Equal ones need not be resent."""

    token: bytes
    argv: tuple[str, ...]
    #: Without it, a ``multiprocessing.Manager`` turns its proxies away.
    authkey: bytes
    settings: settings.Settings
    logs: logs.LoggingSetup
    imports: imports.Imports
    ids: registries.Ids
    variables: dict[str, variables.Variables]

    @classmethod
    def capture(cls) -> "CallerContext":
        token = secrets.token_bytes(8)
        _captured.add(token)
        return cls(
            token,
            tuple(sys.argv),
            bytes(multiprocessing.current_process().authkey),
            settings.capture(),
            logs.LoggingSetup.capture(),
            imports.Imports.capture(),
            registries.capture(),
            {name: variables.capture(module) for name, module in imports.users_modules().items()},
        )

    def extended(self) -> "CallerContext":
        """With the ids and the modules that the caller has added since, which new envs may need."""
        modules = imports.users_modules()
        new = {name: variables.capture(modules[name]) for name in modules.keys() - self.variables}
        return self._replace(
            imports=imports.Imports.capture(),
            ids=registries.capture(),
            variables=self.variables | new,
        )

    def apply(self) -> None:
        """In a worker, on the thread that will step the envs, before anything is unpickled.

        What concerns a module waits until the worker imports that. When it is
        called again on an ``extended`` context, it applies only what that has added.
        """
        forked = self.token in _captured
        self.imports.apply()
        if self.token not in _applied:
            sys.argv[:] = self.argv
            multiprocessing.current_process().authkey = self.authkey
            settings.apply(self.settings)
            if forked:
                _for_good.enter_context(torch_modes(FRESH_THREAD))
                variables.keep_inherited()
            else:
                self.logs.apply()
            _applied.add(self.token)
        registries.apply(self.ids)
        for name in self.variables:
            imports.when_imported(name, "variables", functools.partial(self._complete, name))

    def _complete(self, name: str, module: ModuleType) -> None:
        if variables.apply(self.variables[name], name, module):
            self.logs.apply()  # the module may have added handlers that the set-up already has
