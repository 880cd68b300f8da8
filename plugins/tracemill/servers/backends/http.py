"""Requests to one server, with each way that they can fail turned into a Fault."""

import socket
from contextlib import suppress
from typing import Any, Self

import aiohttp
import msgspec

from tracemill.servers.backends.faults import Busy, Disconnected, Fault, NeverConnected, Refused, error_for

QUICK = 30.0  # seconds for a question that needs no generation


class Http:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url
        self._key = api_key

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            # The server closes idle connections after 5 s; reusing one at that moment loses a request.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3, socket_factory=_probing_socket),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        )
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
            # A proxy's error page may quote our headers.
            raise error_for(status, data.replace(self._key.encode(), b"***") if self._key else data, self.url)
        try:
            return msgspec.json.decode(data)
        except ValueError:
            raise Fault("the reply was cut off or is not JSON") from None

    async def send(self, path: str, body: Any, timeout: float | None) -> tuple[int, bytes]:
        try:
            async with self._http.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=None if body is None else msgspec.json.encode(body),
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=15),
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NeverConnected(f"cannot connect ({getattr(error, 'strerror', None) or 'timed out'})") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Disconnected(f"the connection broke ({type(error).__name__})") from None


def required(answer: Any, name: str) -> Any:
    if not isinstance(answer, dict) or answer.get(name) is None:
        raise Fault(f"the reply has no {name!r}")
    return answer[name]


def _probing_socket(address: Any) -> socket.socket:
    """A reply is silent for up to an hour. TCP probes keep firewalls from dropping it, and find dead hosts."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with suppress(AttributeError):  # not on macOS
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 20)
    return sock
