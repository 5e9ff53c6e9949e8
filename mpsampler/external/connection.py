"""A client's calls over HTTP, repeated until they are answered."""

import contextlib
import http.client
import os
import time
import urllib.parse
import uuid
from typing import Any

from mpsampler.external import protocol, tokens
from mpsampler.external.protocol import Message, RequestError
from mpsampler.ipc.signals import raised_by_signal_handler

_KINDS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
#: After this long without a reply, the request is sent again on a new socket.
_REPLY_SECONDS = protocol.HOLD_SECONDS + 10


class Connection:
    """Safe to share between threads: each call borrows a socket that nobody else is using."""

    def __init__(self, address: str, token: str | None, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._url = urllib.parse.urlsplit(address if "://" in address else f"http://{address}")
        if self._url.scheme not in _KINDS or not self._url.hostname or self._url.port == 0:
            raise ValueError(f"address must be like 'http://127.0.0.1:9900', not {address!r}.")
        self._token = tokens.chosen_token(token)
        self._is_near = tokens.is_loopback(self._url.hostname)
        self._idle: list[http.client.HTTPConnection] = []
        self._pid = os.getpid()

    def call(self, method: str, request_id: str | None = None, **fields: Any) -> Message:
        """The reply. Every attempt has the same ``request_id``, so the server applies only one."""
        body = protocol.dumps({**fields, "request_id": request_id or uuid.uuid4().hex})
        while True:
            status, content = self._post_until_answered(method, body)
            try:
                reply = protocol.loads(content)
                if status == 200:
                    return reply
                refusal = RequestError(reply["message"], reply["error"])
            except (RequestError, KeyError):
                raise ConnectionError(
                    f"{self._address} is not a policy server: it answered {method} with the "
                    f"status {status} and {content[:100]!r}."
                ) from None
            if refusal.code != "queue_full":  # the server has done the waiting
                raise refusal

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _post_until_answered(self, method: str, body: bytes) -> tuple[int, bytes]:
        started, pause = time.monotonic(), 0.0
        deadline = started + self._timeout
        while True:
            # A server that holds the request for its trainer's sake has not gone silent.
            patience = max(deadline - time.monotonic(), 0) + protocol.HOLD_SECONDS + 1
            try:
                return self._post(method, body, min(patience, _REPLY_SECONDS))
            except (OSError, http.client.HTTPException) as error:
                if raised_by_signal_handler(error):
                    raise
                if time.monotonic() + pause > deadline:
                    raise ConnectionError(
                        f"The policy server at {self._address} has not answered within the "
                        f"timeout of {self._timeout:g} seconds: {error}"
                    ) from error
            time.sleep(pause)
            pause = min(2 * pause + 0.01, 0.5)

    def _headers(self) -> dict[str, str]:
        """The user's token never leaves the machine. A server that starts later may make it."""
        token = self._token or (tokens.users_token() if self._is_near else None)
        secret = {"Authorization": f"Bearer {token}"} if token else {}
        return {"Content-Type": "application/json", **secret}

    def _post(self, method: str, body: bytes, seconds: float) -> tuple[int, bytes]:
        if self._pid != os.getpid():  # a forked child must not talk on its parent's sockets
            self.close()
            self._pid = os.getpid()
        try:
            socket = self._idle.pop()
        except IndexError:
            socket = _KINDS[self._url.scheme](self._url.netloc)
        try:
            if socket.sock is None:
                socket.timeout = seconds
                socket.connect()
            socket.sock.settimeout(seconds)
            path = self._url.path.rstrip("/") + protocol.PATH + method
            socket.request("POST", path, body, self._headers())
            response = socket.getresponse()
            content = response.read()
            if response.status in (502, 503, 504):  # the server is stopping, or its proxy says so
                raise ConnectionError(f"status {response.status}")
        except BaseException:
            socket.close()
            raise
        self._idle.append(socket)
        return response.status, content
