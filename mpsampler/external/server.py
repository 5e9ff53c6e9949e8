"""A trainer's input that takes its experience from clients over HTTP."""

import asyncio
import ipaddress
import socket
import threading
from concurrent.futures import Future

from mpsampler.data.arguments import whole_number
from mpsampler.data.batch import EpisodeBatch
from mpsampler.external.protocol import TOKEN_VARIABLE, find_token
from mpsampler.external.reader import ExternalReader
from mpsampler.train.experience.inputs import InputReader, IOContext


class PolicyServerInput(InputReader):
    """Serves a trainer's policy to clients, and gives the trainer their steps.

    Put ``lambda ioctx: PolicyServerInput(ioctx, address, port)`` under the config key ``input``.
    It listens from when the trainer is built until it stops, in a thread of the trainer's process.

    Args:
        ioctx: What the trainer passes to its ``input``.
        address: Any but a loopback address needs a token.
        port: 0 takes a free one.
        token: What clients must present. By default the variable ``MPSAMPLER_TOKEN``, if set.
        max_body_bytes: A larger request is refused.
        max_open_episodes: Past this, ``start_episode`` is refused.
        max_queued_steps: Clients are held up while this many steps wait for the trainer. If the
            trainer's batch is larger, that is the limit.
        episode_timeout: The seconds without a call after which an episode is abandoned.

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
        max_body_bytes: int = 4 << 20,
        max_open_episodes: int = 1024,
        max_queued_steps: int = 2048,
        episode_timeout: float = 300.0,
    ) -> None:
        # Clients import this package too, and do not need the server's extra.
        from mpsampler.external.handler import RequestHandler

        token = find_token(token)
        address = "127.0.0.1" if address == "localhost" else address
        if token is None and not _is_loopback(address):
            raise ValueError(
                f"Other machines could reach {address!r}, so it needs a token. Pass token=, or "
                f"set {TOKEN_VARIABLE}, here and for each client."
            )
        if whole_number("port", port, 0) > 65535:
            raise ValueError(f"port must be at most 65535, not {port}.")
        self._reader = ExternalReader(ioctx, max_open_episodes, max_queued_steps, episode_timeout)
        handler = RequestHandler(
            self._reader, token, whole_number("max_body_bytes", max_body_bytes)
        )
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

    def next(self, num_steps: int) -> EpisodeBatch:
        """Wait for ``num_steps`` steps, and return all that have arrived."""
        return self._reader.next(num_steps)

    def update(self) -> None:
        """Serve the trainer's present weights."""
        self._reader.update()

    def close(self) -> None:
        """Stop listening, and free the port."""
        self._reader.close()
        if not self._stop.done():
            self._stop.set_result(None)
        self._thread.join()


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:  # a name, which may stand for anything
        return False
