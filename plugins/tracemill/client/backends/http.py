"""Requests to one server, with each way that they can fail turned into a Fault."""

import socket
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Self

import aiohttp
import msgspec

from tracemill.client.backends.faults import Busy, Disconnected, Fault, NeverConnected, Refused, Silent, error_for

QUICK = 30.0  # seconds for a question that needs no generation


class Http:
    def __init__(self, url: str, api_key: str | None = None, via: str | None = None) -> None:
        self.url = url
        self._base = via or url
        self._key = api_key

    async def __aenter__(self) -> Self:
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        # The server closes idle connections after 5 s; reusing one at that moment loses a request.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3, socket_factory=_probing_socket)
        self._http = aiohttp.ClientSession(connector=connector, headers=headers)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def optional(self, path: str, body: Any = None) -> dict[str, Any]:
        """The answer, or nothing from a server that lacks this endpoint."""
        try:
            answer = await self.call(path, body, QUICK)
        except (Disconnected, Busy):
            raise
        except (Fault, Refused):
            return {}
        return answer if isinstance(answer, dict) else {}

    async def call(self, path: str, body: Any, timeout: float | None) -> Any:
        status, data = await self.send(path, body, timeout)
        if status != 200:
            raise self._error(status, data)
        try:
            return msgspec.json.decode(data)
        except ValueError:
            raise Fault("the reply was cut off or is not JSON") from None

    async def events(self, path: str, body: Any) -> AsyncGenerator[list[bytes], None]:
        """A stream's events, as many at a time as have arrived. An answer that is no stream counts as one event."""
        try:
            async with self._request(path, body, None) as response:
                if response.status != 200:
                    raise self._error(response.status, await response.read())
                if response.content_type != "text/event-stream":
                    yield [await response.read()]
                    return
                rest = b""
                while not response.content.at_eof():
                    events, rest = _split_events(rest + await response.content.readany())
                    if events:
                        yield events
                        events.clear()  # one may hold a whole reply, and thousands of streams wait here at once
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _fault(error) from None

    async def send(self, path: str, body: Any, timeout: float | None) -> tuple[int, bytes]:
        try:
            async with self._request(path, body, timeout) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _fault(error) from None

    def _error(self, status: int, data: bytes) -> Exception:
        # A proxy's error page may quote our headers.
        return error_for(status, data.replace(self._key.encode(), b"***") if self._key else data, self.url)

    def _request(
        self, path: str, body: Any, timeout: float | None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        if self._http.closed:  # a probe or a request can outlast the server's session
            raise NeverConnected("its session has ended")
        return self._http.request(
            "GET" if body is None else "POST",
            self._base + path,
            data=None if body is None else msgspec.json.encode(body),
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=15),
        )


def _fault(error: Exception) -> Fault:
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return NeverConnected(f"cannot connect ({getattr(error, 'strerror', None) or 'timed out'})")
    if isinstance(error, TimeoutError):
        return Silent()
    return Disconnected(f"the connection broke ({type(error).__name__})")


def _split_events(data: bytes) -> tuple[list[bytes], bytes]:
    """The whole events, and what has arrived of the next."""
    *lines, rest = data.split(b"\n")
    events = [line.removeprefix(b"data:") for line in lines if line.startswith(b"data:")]
    return [event for event in events if event.strip() != b"[DONE]"], rest


def required(answer: Any, name: str) -> Any:
    if not isinstance(answer, dict) or answer.get(name) is None:
        raise Fault(f"the reply has no {name!r}")
    return answer[name]


def _probing_socket(address: Any) -> socket.socket:
    """A reply may be silent for a long time. TCP probes keep firewalls from dropping it, and find dead hosts."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with suppress(AttributeError):  # not on macOS
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 20)
    return sock
