"""It sees the GPUs of the scripted nvidia-smi, or else as many as DEVICES says."""

import os
import subprocess
from contextlib import suppress


def _memories():
    if "DEVICES" in os.environ:
        return ["196592"] * int(os.environ["DEVICES"])
    with suppress(OSError, subprocess.CalledProcessError):
        lines = subprocess.check_output(["nvidia-smi", "--query-gpu=index,uuid,memory.used,memory.total"], text=True)
        return [line.rpartition(", ")[2] for line in lines.splitlines()]
    return []


def get_device():
    return "cuda"


def get_device_count():
    return len(_memories())


def get_device_name():
    return "Scripted GPU"


def get_device_memory_capacity(device):
    return int(_memories()[0].replace("N/A", "0"))
