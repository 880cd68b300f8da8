"""Where a server is, and the key that it requires."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Address:
    """A server that a recipe attaches to has only `url` and `api_key`. The other fields are for a launched server."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    via: str | None = None  # where this process connects instead, such as the end of a tunnel
    start_id: str = ""  # new at each of the server's starts
    image: str | None = None  # that it runs from, as NAME@DIGEST
    role: str = "server"
    sides: tuple["Address", ...] = ()  # the prefill and decode servers behind it
    most_requests: int | None = None  # at once, if the way there sets a limit
    note_progress: Callable[[], None] = lambda: None  # tells its supervisor that it does useful work
