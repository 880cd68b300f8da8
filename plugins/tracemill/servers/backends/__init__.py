"""How to talk to each kind of server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tracemill.servers.backends.base import Backend, model_cards
from tracemill.servers.backends.faults import patiently
from tracemill.servers.backends.http import Http
from tracemill.servers.backends.sglang import Sglang
from tracemill.servers.backends.vllm import Vllm

BACKENDS: tuple[type[Backend], ...] = (Vllm, Sglang)  # the first that recognises a server serves it


@asynccontextmanager
async def connect(url: str, api_key: str | None = None) -> AsyncIterator[Backend]:
    """Raises a Fault if nothing answers there."""
    async with Http(url, api_key) as http:
        card = (await patiently(lambda: model_cards(http)))[0]
        yield next(backend for kind in BACKENDS if (backend := kind.recognise(http, card)))
