"""The roster against hosts whose links fail, and servers that never answer."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import pytest

from tracemill.client import backends
from tracemill.client.pool import roster
from tracemill.client.pool.roster import NoServer, Roster
from tracemill.launch.address import Address
from tracemill.launch.reach.hosts import LinkDropped
from tracemill.launch.servers import ServerId


@pytest.mark.parametrize("first_contact", [False, True])
def test_a_host_that_takes_the_login_and_never_answers_is_given_up(monkeypatch, first_contact):
    clock = SimpleNamespace(now=1)
    monkeypatch.setattr(roster, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def locate(*_, **__):
        clock.now += 90
        assert clock.now < 2000
        raise LinkDropped("The agent on gpu1 does not answer.")

    recipe = SimpleNamespace(server=SimpleNamespace(hang_timeout=0, outage_timeout=900))
    servers = SimpleNamespace(ids=lambda: [ServerId(0)], locate=locate, recipe=recipe)
    subject = Roster(servers, None, threading.Event(), preflight_again=False, first_contact=first_contact)
    with pytest.raises(NoServer, match=r"No server has answered for 990 s.*gpu1 does not answer"):
        asyncio.run(subject.watch())


def test_a_server_that_is_silent_from_the_start_is_given_up_after_one_wait(monkeypatch):
    monkeypatch.setattr(backends, "QUICK", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"

        async def locate(*_, **__):
            return Address(url, None)

        servers = SimpleNamespace(ids=lambda: [ServerId(0)], locate=locate, launch=None)
        subject = Roster(servers, None, threading.Event(), preflight_again=True, first_contact=True)
        with pytest.raises(NoServer, match=f"{url}: it takes the connection, but does not answer. Start the server"):
            asyncio.run(subject.watch())
