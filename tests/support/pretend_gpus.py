"""Runs a script in SGLang's CPU runtime, with SGLang believing in the GPUs that the scripted nvidia-smi lists.

That is enough for its detection of devices and its resolver, which touch no GPU.
"""

import runpy
import subprocess
import sys
from pathlib import Path

import sglang.srt.server_args  # noqa: F401  Modules that import kernels have to find no GPU.
import torch
from sglang.srt.runtime_context import override_platform
from sglang.srt.utils import device

CAPABILITIES = {"H100": (9, 0), "H200": (9, 0), "B200": (10, 0), "RTX PRO 6000": (12, 0), "RTX 4090": (8, 9)}


def pretend(count, name, mib):
    major, minor = next(capability for kind, capability in CAPABILITIES.items() if kind in name)
    facts = {
        "get_device": "cuda",
        "get_device_count": count,
        "get_device_name": name,
        "get_device_memory_capacity": mib,
        "get_device_capability": (major, minor),
        "get_device_sm": major * 10 + minor,
        "is_sm90_supported": major == 9,
        "is_hopper_with_cuda_12_3": major == 9,
        "is_sm100_supported": major == 10,
        "is_sm100_or_sm110_supported": major == 10,
        "is_sm120_supported": major == 12,
        "is_blackwell_supported": major >= 10,
    }
    for function, value in facts.items():
        real = getattr(device, function)
        for module in [module for name, module in sys.modules.items() if name.startswith("sglang.")]:
            if vars(module).get(function) is real:
                setattr(module, function, lambda *_, value=value, **__: value)
    torch.cuda.get_device_capability = lambda *_: (major, minor)
    override_platform(is_cuda=True, has_flashinfer=True).install()


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))
    listed = subprocess.check_output(["nvidia-smi", "--query-gpu=name,memory.total"], text=True).splitlines()
    name, mib = listed[0].split(", ")
    pretend(len(listed), name, int(mib))
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
