"""What the SGLang on a host has said. agent/scripts/ask_sglang.py prints these."""

from typing import Any

import msgspec


class ShippedCommand(msgspec.Struct, frozen=True):
    """One of the launch commands of SGLang's cookbook."""

    mode: str | None  # such as high-throughput
    verified: bool
    gpus: int
    url: str
    env: dict[str, str]
    argv: list[str]


class Devices(msgspec.Struct, frozen=True):
    version: str
    count: int = 0
    name: str = ""
    mib: int = 0
    commands: list[ShippedCommand] = []  # for the model on this kind of device


class Resolution(msgspec.Struct, frozen=True):
    """What SGLang makes of a command line. If only its parser was asked, the fields from `refusal` on are empty."""

    version: str
    options: list[str]  # all that its parser knows
    error: str | None = None  # the parser's
    refusal: str | None = None  # the resolver's
    unresolved: str | None = None  # the resolver broke down, which says nothing of a real start
    in_force: dict[str, Any] = {}
    chosen: list[str] = []  # the names of those in force that the resolver has set
    context: int = 0
    token_bytes: int = 0  # of the KV pool, on each GPU
    more_ports: int = 0  # in a row, from that of dist_init_addr on
