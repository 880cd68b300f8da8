"""What a launch asks of Slurm, and what it can expect of the job's nodes."""

import math
import re
from dataclasses import replace

from tracemill.launch.agent.gpus import Gpu, NoGpu
from tracemill.launch.agent.survey import Survey
from tracemill.recipe.launch import Launch


def job_options(launch: Launch) -> list[str]:
    """The options of `sbatch`."""
    job = launch.slurm
    assert job
    ours = {
        "nodes": launch.nodes,
        "ntasks_per_node": 1,
        "partition": job.partition,
        "account": job.account,
        "gres": f"gpu:{job.gpus}" if job.gpus else None,
        "cpus_per_task": job.cpus,
        "mem": job.memory,
        "time": math.ceil(job.time / 60) if job.time else None,
    }
    options = []
    for name, value in {**ours, **job.args}.items():
        option = "--" + name.replace("_", "-")
        if value is True:
            options.append(option)
        elif value is not None and value is not False:
            options.append(f"{option}={value}")
    return options


def gpus_per_node(launch: Launch) -> int:
    """`slurm.args` may ask for the GPUs too, as it must to name their type."""
    assert launch.slurm
    args = launch.slurm.args
    if in_gres := re.findall(r"\bgpu(?::[^,]*?)??(?::(\d+))?(?:,|$)", str(args.get("gres"))):
        return sum(int(count or 1) for count in in_gres)
    for name, nodes in (("gpus_per_node", 1), ("gpus_per_task", 1), ("gpus", launch.nodes)):
        if counts := re.findall(r"(\d+)(?:,|$)", str(args.get(name))):
            return sum(map(int, counts)) // nodes
    return launch.slurm.gpus


def expected_nodes(launch: Launch, login: Survey) -> list[Survey]:
    """What the nodes will be like, as far as the login node and the recipe tell."""
    gpus = [Gpu(str(index), f"GPU-{index}", used_mib=0, total_mib=0) for index in range(gpus_per_node(launch))]
    no_gpu = None if gpus else NoGpu("server.launch.slurm asks for no GPU", suspicious=False)
    variables = {name: value for name, value in login.variables.items() if name != "CUDA_VISIBLE_DEVICES"}
    node = replace(login, gpus=gpus, no_gpu=no_gpu, variables=variables, interfaces={})
    return [replace(node, address=f"NODE_{number}") for number in range(1, launch.nodes + 1)]
