"""A limit on the time of a Jinja rendering, for which Jinja's sandbox has no hook."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes

_deadline = ContextVar[float | None]("deadline", default=None)


class OutOfTime(Exception):
    pass


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """The seconds are the thread's own, so a busy machine refuses no more than an idle one."""
    before = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _deadline.reset(before)


def compile_limited(jinja: jinja2.Environment, tree: nodes.Template) -> jinja2.Template:
    """A template that raises OutOfTime in a loop or a macro, once the `time_limit` around it has passed."""
    jinja.filters["_tick"] = _tick
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Block))):
        assert isinstance(node, nodes.For | nodes.Macro | nodes.Block)
        tick = nodes.Filter(nodes.Const(None), "_tick", [], [], None, None, lineno=node.lineno)
        node.body.insert(0, nodes.ExprStmt(tick, lineno=node.lineno))
    return jinja.from_string(tree.set_environment(jinja))  # type: ignore[arg-type]


@jinja2.pass_context  # so that it is not evaluated just once, when the template is compiled
def _tick(*_: Any) -> None:
    deadline = _deadline.get()
    if deadline is not None and time.thread_time() > deadline:
        raise OutOfTime
