"""How to talk to each kind of server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from tracemill.client.backends.base import Backend, model_cards
from tracemill.client.backends.disaggregated import Disaggregated
from tracemill.client.backends.faults import Silent, patiently
from tracemill.client.backends.http import QUICK, Http
from tracemill.client.backends.router import Router
from tracemill.client.backends.sglang import Sglang
from tracemill.client.backends.vllm import Vllm
from tracemill.launch.address import Address

BACKENDS: tuple[type[Backend], ...] = (Vllm, Router, Sglang)  # the first that recognises a server serves it


@asynccontextmanager
async def connect(address: Address) -> AsyncIterator[Backend]:
    """Raises a Fault if nothing answers there."""
    async with AsyncExitStack() as stack:
        every = (address, *address.sides)
        http, *behind = [await stack.enter_async_context(Http(each.url, each.api_key, each.via)) for each in every]
        if behind:
            yield Disaggregated(http, [(side.role, Sglang(h)) for side, h in zip(address.sides, behind, strict=True)])
        else:
            yield await _greeted(http)


async def _greeted(http: Http) -> Backend:
    """All tries share one time limit. Listing its models is no work for a server, so one that is busy answers too."""
    try:
        async with asyncio.timeout(QUICK):
            return await patiently(lambda: _recognised(http))
    except TimeoutError:
        raise Silent from None


async def _recognised(http: Http) -> Backend:
    card = (await model_cards(http))[0]
    for kind in BACKENDS:
        if backend := await kind.recognise(http, card):
            return backend
    raise AssertionError("the last takes any server")
