"""The `sglang` connection type."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from tracemill.airflow.connections import AirflowConnections
from tracemill.errors import TracemillError

if TYPE_CHECKING:
    from tracemill.dataset.sessions import ServerInfo

_ANSWER_SECONDS = 25.0  # SGLang's own health check gives up after 20 s


class SGLangHook(BaseHook):
    """The servers that a connection names: SGLang, its router, or vLLM."""

    conn_name_attr = "sglang_conn_id"
    default_conn_name = "sglang_default"
    conn_type = "sglang"
    hook_name = "SGLang"

    def __init__(self, sglang_conn_id: str = default_conn_name, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sglang_conn_id = sglang_conn_id

    def describe(self) -> dict[str, ServerInfo]:
        """What each server says of itself, by URL. Raises TracemillError unless all are healthy."""
        from tracemill.client.backends import connect
        from tracemill.client.backends.faults import Busy, Fault
        from tracemill.launch.address import Address
        from tracemill.launch.servers import connection_servers

        urls, key = connection_servers(AirflowConnections(), self.sglang_conn_id)

        async def ask(url: str) -> ServerInfo:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS), connect(Address(url, key)) as client:
                    if not await client.healthy():
                        raise Busy("it is starting, or not healthy")
                    return await client.describe()
            except Fault as fault:
                raise TracemillError(f"{url}: {fault}.") from None
            except TimeoutError:
                raise TracemillError(
                    f"{url} has not answered within {_ANSWER_SECONDS:g} s. It may hang, or be another kind of server."
                ) from None

        return {url: asyncio.run(ask(url)) for url in urls}

    def test_connection(self) -> tuple[bool, str]:
        try:
            servers = self.describe()
        except TracemillError as error:
            return False, str(error)
        return True, "; ".join(f"{url} serves {', '.join(info.names)}" for url, info in servers.items())
