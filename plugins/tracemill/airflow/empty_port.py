"""Makes the Test button work for an `sglang` connection that has no port.

Airflow's page sends the missing port as 0. Its API takes that for another server than the stored one, and refuses.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send


class EmptyPort:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def mended() -> Message:
            message = await receive()
            with suppress(ValueError, LookupError, TypeError):  # so small a body comes in one piece
                body = json.loads(message["body"])
                if (body["conn_type"], body["port"]) == ("sglang", 0):
                    return {**message, "body": json.dumps(body | {"port": None}).encode()}
            return message

        tests = scope["type"] == "http" and scope["path"].endswith("/api/v2/connections/test")
        await self._app(scope, mended if tests else receive, send)
