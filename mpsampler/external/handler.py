"""From HTTP requests to calls of an ``ExternalReader``."""

import asyncio
import contextlib
import hmac
import inspect
import logging
import reprlib
import socket
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

from mpsampler.external import checks, protocol, tokens
from mpsampler.external.protocol import Message, RequestError
from mpsampler.external.reader import ExternalReader

try:
    from aiohttp import web
except ImportError as error:
    raise ImportError(
        'A policy server needs aiohttp. In a checkout of mpsampler, run: pip install ".[external]"'
    ) from error

_log = logging.getLogger(__name__)

_EPISODES_REMEMBERED = 10_000
_REPLIES_REMEMBERED = 16


class _Method:
    """One of the reader's methods, whose parameters are the fields of a request."""

    def __init__(self, function: Callable[..., Message | None]) -> None:
        self.name, self._function = function.__name__, function
        parameters = inspect.signature(function).parameters
        self._fields = list(parameters)
        self._required = [name for name, own in parameters.items() if own.default is own.empty]

    def __call__(self, fields: Message) -> Message:
        checks.check_fields(self.name, fields, self._required, self._fields)
        reply = self._function(**fields) or {}
        if "action" in reply:  # so that a simple client need not read the binary form
            reply["action"] = protocol.as_lists(reply["action"])
        return reply


class _Replies:
    """The last replies in each recent episode, so that a repeated request is not applied again."""

    def __init__(self) -> None:
        self._by_episode: OrderedDict[str, dict[tuple[str, str], bytes]] = OrderedDict()

    def get(self, episode_id: str, request: tuple[str, str]) -> bytes | None:
        return self._by_episode.get(episode_id, {}).get(request)

    def add(self, episode_id: str, request: tuple[str, str], reply: bytes) -> None:
        replies = self._by_episode.setdefault(episode_id, {})
        replies[request] = reply
        if len(replies) > _REPLIES_REMEMBERED:
            del replies[next(iter(replies))]
        self._by_episode.move_to_end(episode_id)
        if len(self._by_episode) > _EPISODES_REMEMBERED:
            self._by_episode.popitem(last=False)


class RequestHandler:
    """Answers requests on one event loop. A request is applied with no ``await`` inside it."""

    def __init__(self, reader: ExternalReader, token: str, max_body_bytes: int) -> None:
        self._reader, self._max_body_bytes = reader, max_body_bytes
        self._authorization = f"Bearer {token}".encode()
        self._replies = _Replies()
        self._room = asyncio.Event()
        description = reader.describe() | {"max_body_bytes": max_body_bytes}

        def describe() -> Message:
            return description

        functions: list[Callable[..., Message | None]] = [
            *(describe, reader.start_episode, reader.get_action, reader.log_action),
            *(reader.log_returns, reader.end_episode, reader.get_policy, reader.log_steps),
            reader.log_gap,
        ]
        self._methods = {protocol.PATH + own.__name__: _Method(own) for own in functions}

    async def serve(self, listener: socket.socket, stop: Future[None]) -> None:
        loop = asyncio.get_running_loop()

        def announce_room() -> None:
            with contextlib.suppress(RuntimeError):  # this port has closed before the reader
                loop.call_soon_threadsafe(self._room.set)

        application = web.Application(client_max_size=self._max_body_bytes)
        application.router.add_route("*", "/{path:.*}", self._respond)
        runner = web.AppRunner(
            application, access_log=None, auto_decompress=False, shutdown_timeout=0.2
        )
        await runner.setup()
        try:
            self._reader.on_room.append(announce_room)
            await web.SockSite(runner, listener).start()
            await asyncio.wrap_future(stop)
        finally:
            await runner.cleanup()

    async def _respond(self, request: web.Request) -> web.Response:
        try:
            method = self._admit(request)
            body, status = await self._apply(method, await self._read(request)), 200
        except Exception as error:
            if not isinstance(error, RequestError):
                _log.exception("The policy server failed on a request for %s.", request.path)
                error = RequestError(f"The server failed: {error!r}", "server_error")
            body, status = (
                protocol.dumps({"error": error.code, "message": str(error)}),
                error.status,
            )
        return web.Response(body=body, status=status, content_type="application/json")

    def _admit(self, request: web.Request) -> _Method:
        """All that can be refused before the body is read."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            raise RequestError(
                "The token is missing or wrong. Unless it was given one, the server's is in its "
                f"user's ~/.config/mpsampler/token. Pass it as token=, or set {tokens.VARIABLE}.",
                "bad_token",
            )
        if request.path not in self._methods:
            raise RequestError(
                f"The path {reprlib.repr(request.path)} is not one of {list(self._methods)}.",
                "unknown_method",
            )
        if request.method != "POST":
            raise RequestError(f"Use POST, not {request.method}.", "post_only")
        if (request.content_length or 0) > self._max_body_bytes:
            raise self._too_large()
        return self._methods[request.path]

    async def _read(self, request: web.Request) -> Message:
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise self._too_large() from None
        except (ConnectionError, web.RequestPayloadError) as error:
            raise RequestError(f"The body did not arrive whole: {error}") from None
        return protocol.loads(body or b"{}")

    def _too_large(self) -> RequestError:
        message = f"The body is larger than the limit of {self._max_body_bytes} bytes."
        return RequestError(message, "body_too_large")

    async def _apply(self, method: _Method, fields: Message) -> bytes:
        """Hold the request for a while if the queue is full, which is what slows a client."""
        request_id = fields.pop("request_id", None)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(protocol.HOLD_SECONDS):
                while True:
                    try:
                        return self._apply_once(method, fields, request_id)
                    except RequestError as error:
                        if error.code != "queue_full":
                            raise
                    self._room.clear()
                    await self._room.wait()
        return self._apply_once(method, fields, request_id)

    def _apply_once(self, method: _Method, fields: Message, request_id: str | None) -> bytes:
        if request_id is None:
            return protocol.dumps(method(fields))
        checks.check_id("request_id", request_id)
        episode_id = fields.get("episode_id")
        episode_id = request_id if episode_id is None else episode_id
        checks.check_id("episode_id", episode_id)
        reply = self._replies.get(episode_id, (method.name, request_id))
        if reply is None:
            reply = protocol.dumps(method(fields))
            if method.name not in ("describe", "get_policy"):  # large, and they change nothing
                self._replies.add(episode_id, (method.name, request_id), reply)
        return reply
