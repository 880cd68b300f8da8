"""What a launch has to know about this host."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from tracemill.errors import FatalError
from tracemill.launch.agent import cpu, gpus, network
from tracemill.launch.agent.environment import installed_sglang
from tracemill.launch.agent.gpus import Gpu, NoGpu
from tracemill.launch.agent.machine import Machine, this_machine

SKIP_MEMORY_CHECK = "TRACEMILL_SKIP_MEMORY_CHECK"
VISIBLE_DEVICES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_VARIABLES = (*VISIBLE_DEVICES, "TRACEMILL_SGLANG_PYTHON", SKIP_MEMORY_CHECK)


@dataclass(frozen=True)
class Survey:
    gpus: list[Gpu]
    no_gpu: NoGpu | None  # set if `gpus` is empty
    machine: Machine
    variables: dict[str, str]  # the few environment variables that bear on a launch
    user_home: str
    address: str
    interfaces: dict[str, str]
    sglang_python: str | None
    cpu_python: str
    cpu_environment: dict[str, str]
    cpu_unsupported: str | None  # why the CPU runtime can't run here


def survey() -> Survey:
    installed = gpus.installed()
    unsupported = None
    try:
        cpu.require_supported()
    except FatalError as error:
        unsupported = str(error)
    return Survey(
        gpus=installed,
        no_gpu=None if installed else gpus.why_none(),
        machine=this_machine(),
        variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        user_home=str(Path.home()),
        address=network.own_address(),
        interfaces=network.interfaces(),
        sglang_python=installed_sglang(),
        cpu_python=str(cpu.python()),
        cpu_environment=cpu.ENVIRONMENT,
        cpu_unsupported=unsupported,
    )
