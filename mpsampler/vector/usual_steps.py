"""Both ends of a vector env's usual step: of all its envs, with the actions in shared memory.

The parent asks for it in each worker's mailbox. A worker that has just taken such a step listens
there for a moment, takes the next one at once and answers there, while the pool thinks it idle.
If any worker does not, all get the job ``STEP``, whose reply is the outcome of that same step,
whether or not it has been taken by then. So waking, errors, deaths and stalls stay with the pool.
"""

import os
import pickle
from collections.abc import Callable
from typing import Any

from mpsampler.ipc import pickling
from mpsampler.ipc.mailbox import ORDERED, Mailbox
from mpsampler.ipc.memory.progress_counters import ITEM
from mpsampler.ipc.process import keeper
from mpsampler.ipc.waiting import Waiter
from mpsampler.pool.handler import USER_ERRORS
from mpsampler.pool.protocol import Importable

#: Longer than a sampler's, since a vector env waits at every step. It covers a step of 16 MuJoCo
#: envs on a busy machine.
SPIN_SECONDS = 0.006


class StepServer:
    """A worker's end.

    Args:
        step: Takes a step, given the type code of the actions, and returns its result.
        cells: The worker's progress counters.
    """

    def __init__(self, mailbox: Mailbox, step: Callable[[str], Any], cells: memoryview) -> None:
        self._mailbox, self._step, self._cells = mailbox, step, cells
        self._pid = os.getpid()
        self._result: Any = None
        self._failure: tuple[BaseException, int] | None = None  # with the row of the env
        self._expects_more = False
        mailbox.listen(False)  # this worker's predecessor may have died listening

    def report(self) -> Any:
        """The job ``STEP``."""
        if self._mailbox.has_request():
            self._failure = None
            self._result = self._step(chr(self._mailbox.take()))
        elif self._failure is not None:
            error, self._cells[ITEM] = self._failure
            raise error
        self._expects_more = ORDERED
        return self._result

    def listen(self, waiter: Waiter) -> None:
        """Take steps for as long as they follow each other closely, and no command comes.

        It does so only right after ``report``. After any other job, a request that is still there
        belongs to a call that was given up.
        """
        mailbox, expected, self._expects_more = self._mailbox, self._expects_more, False
        waiter.spin_seconds = SPIN_SECONDS
        if not (expected and waiter.will_spin):
            return
        mailbox.listen(True)
        while self._failure is None and waiter.spin(mailbox.has_request):
            self._answer()
        mailbox.listen(False)
        if self._failure is None and mailbox.has_request():  # the parent may have just missed that
            self._answer()

    def _answer(self) -> None:
        try:
            self._result = self._step(chr(self._mailbox.take()))
            body = _as_bytes(self._result)
        except USER_ERRORS as error:
            self._failure, body = (error, self._cells[ITEM]), None
        if os.getpid() != self._pid:  # user code forked, and its child has come back here
            os._exit(0)
        keeper.flush_output()
        self._mailbox.answer(body)


def _as_bytes(result: Any) -> bytes | None:
    """None if it has buffers that are too large to copy through a mailbox."""
    if result is None:
        return b""
    if type(result) is Importable:
        return pickle.dumps(result.value, 5)
    stream, *buffers = pickling.dump(result)
    return None if buffers else stream
