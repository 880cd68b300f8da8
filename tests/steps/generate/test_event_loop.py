import selectors
import socket
from contextlib import ExitStack

import pytest

from tracemill.steps.generate import event_loop


@pytest.fixture
def watching(monkeypatch):
    """A selector on silent sockets, their other ends, and its pauses. In each pause, three of them get a piece."""

    def watch(count):
        selector, pauses = stack.enter_context(event_loop.GatheringSelector()), []
        pairs = [[*map(stack.enter_context, socket.socketpair())] for _ in range(count)]
        for ours, _ in pairs:
            selector.register(ours, selectors.EVENT_READ)

        def sleep(seconds):
            pauses.append(seconds)
            for _, theirs in pairs[:3]:
                theirs.send(b"piece")

        monkeypatch.setattr(event_loop, "sleep", sleep)
        return selector, [theirs for _, theirs in pairs], pauses

    with ExitStack() as stack:
        yield watch


@pytest.mark.parametrize(("timeout", "pause"), [(None, 0.025), (60, 0.025), (0.001, 0.001)])
def test_pieces_of_many_streams_gather_but_never_past_a_timer(watching, timeout, pause):
    selector, _, pauses = watching(64)
    assert len(selector.select(timeout)) == 3 and pauses == [pause]


def test_a_loop_with_work_to_do_does_not_pause(watching):
    selector, senders, pauses = watching(64)
    assert selector.select(0) == []
    senders[-1].send(b"piece")
    assert len(selector.select(60)) == 1 and pauses == []


def test_a_few_streams_are_never_kept_waiting(watching):
    selector, _, pauses = watching(63)
    assert selector.select(0.001) == [] and pauses == []
