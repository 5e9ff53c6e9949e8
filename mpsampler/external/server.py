"""Taking a trainer's experience from clients over HTTP."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import Future, InvalidStateError

from mpsampler.data.arguments import whole_number
from mpsampler.data.batch import EpisodeBatch
from mpsampler.external import tokens
from mpsampler.external.env import ExternalEnv
from mpsampler.external.reader import ExternalReader
from mpsampler.train.experience.inputs import InputReader, IOContext

_MAX_BODY_BYTES = 4 << 20


class PolicyServerInput(InputReader):
    """Serves a trainer's policy to clients, and gives the trainer their steps.

    Put ``lambda ioctx: PolicyServerInput(ioctx, address, port)`` under the config key ``input``.
    It listens from when the trainer is built until it stops, in a thread of the trainer's process.
    If a trainer has several, each on its own port, they share the first one's queue and limits.

    Args:
        ioctx: What the trainer passes to its ``input``.
        address: Any but a loopback address needs a token.
        port: 0 takes a free one.
        token: What clients must present. By default the variable ``MPSAMPLER_TOKEN``, or else a
            secret in ``~/.config/mpsampler/token``, which only this user's clients can read.
        max_body_bytes: A larger request is refused.
        max_open_episodes: Past this, ``start_episode`` is refused.
        max_queued_steps: Clients are held up while this many steps wait for the trainer. If the
            trainer's batch is larger, that is the limit.
        episode_timeout: The seconds without a call after which an episode is abandoned. Time
            during which the queue is full does not count.

    Attributes:
        url: What to give ``PolicyClient``.
        port: The port that it listens on.

    Raises:
        ValueError: If the address needs a token, or an argument is bad.
        OSError: If the port is taken.
    """

    def __init__(
        self,
        ioctx: IOContext,
        address: str = "127.0.0.1",
        port: int = 9900,
        *,
        token: str | None = None,
        max_body_bytes: int = _MAX_BODY_BYTES,
        max_open_episodes: int = 1024,
        max_queued_steps: int = 2048,
        episode_timeout: float = 300.0,
    ) -> None:
        first = ioctx.first_reader
        self.feeds = first if isinstance(first, PolicyServerInput) else None
        self._reader: ExternalReader = (
            self.feeds._reader
            if self.feeds
            else ExternalReader(ioctx, max_open_episodes, max_queued_steps, episode_timeout)
        )
        self._listener = _Listener(self._reader, address, port, token, max_body_bytes)
        self.url, self.port = self._listener.url, self._listener.port

    def next(self, num_steps: int) -> EpisodeBatch:
        """Wait for ``num_steps`` steps, and return all that have arrived."""
        return self._reader.next(num_steps)

    def update(self) -> None:
        """Serve the trainer's present weights."""
        self._reader.update()

    def close(self) -> None:
        """Stop listening, and free the port."""
        (self._listener if self.feeds else self._reader).close()


class PolicyServer:
    """Lets clients play the episodes of an ``ExternalEnv``, as RLlib's older scripts do.

    In the env's ``run``, call ``PolicyServer(self, address, port).serve_forever()``. The other
    arguments and the attributes are those of ``PolicyServerInput``.
    """

    def __init__(
        self,
        external_env: ExternalEnv,
        address: str = "127.0.0.1",
        port: int = 9900,
        *,
        token: str | None = None,
        max_body_bytes: int = _MAX_BODY_BYTES,
    ) -> None:
        self._reader = external_env.trainers_reader()
        self._listener = _Listener(self._reader, address, port, token, max_body_bytes)
        self.url, self.port = self._listener.url, self._listener.port

    def serve_forever(self) -> None:
        """Wait until the trainer stops, and then end the calling thread."""
        with contextlib.closing(self._listener):
            self._reader.wait_for_stop()
        raise SystemExit


class _Listener:
    """One port, which a thread serves until this or the reader is closed."""

    def __init__(
        self, reader: ExternalReader, address: str, port: int, token: str | None, max_bytes: int
    ) -> None:
        # Clients import this package too, and do not need the server's extra.
        from mpsampler.external.handler import RequestHandler

        token = tokens.chosen_token(token)
        address = "127.0.0.1" if address == "localhost" else address
        if token is None and not tokens.is_loopback(address):
            raise ValueError(
                f"Other machines could reach {address!r}, so it needs a token. Pass token=, or "
                f"set {tokens.VARIABLE}, here and for each client."
            )
        if whole_number("port", port, 0) > 65535:
            raise ValueError(f"port must be at most 65535, not {port}.")
        max_bytes = whole_number("max_body_bytes", max_bytes)
        handler = RequestHandler(reader, token or tokens.make_users_token(), max_bytes)
        ipv6 = ":" in address
        family = socket.AF_INET6 if ipv6 else socket.AF_INET
        listener = socket.create_server((address, port), family=family)
        self.port: int = listener.getsockname()[1]
        self.url = f"http://[{address}]:{self.port}" if ipv6 else f"http://{address}:{self.port}"
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run,
            args=(handler.serve(listener, self._stop),),
            name="PolicyServerInput",
            daemon=True,
        )
        self._thread.start()
        reader.servers.callback(self.close)

    def close(self) -> None:
        with contextlib.suppress(InvalidStateError):  # it has been closed before
            self._stop.set_result(None)
        self._thread.join()
