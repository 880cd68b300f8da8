"""Each engine's command for a container that is like a process of this account: its network, GPUs and limits."""

from __future__ import annotations

import os
import resource
import shutil
from dataclasses import dataclass
from pathlib import Path

from tracemill.launch.agent import gpus, images
from tracemill.launch.agent.images import Image, Pulled
from tracemill.launch.agent.mounts import Mount

_DEVICES = Path("/dev")
_LIMITS = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC, "memlock": resource.RLIMIT_MEMLOCK}


@dataclass(frozen=True)
class Container:
    name: str
    image: Image
    pulled: Pulled
    mounts: list[Mount]
    argv: list[str]

    def command(self) -> list[str]:
        """It keeps its standard input open, and leaves nothing once `argv` has ended."""
        by_engine = {"apptainer": _apptainer, "pyxis": _pyxis, "docker": _docker, "podman": _podman}
        return by_engine[self.pulled.engine](self)

    @property
    def vendor(self) -> str | None:
        """Of the GPUs that it gets. A login node has none to give."""
        if not self.image.gpus:
            return None
        if shutil.which("nvidia-smi") and gpus.installed():
            return "nvidia"
        return "amd" if (_DEVICES / "kfd").exists() else None


def _apptainer(container: Container) -> list[str]:
    options = ["--cleanenv", "--no-eval", "--no-mount=home,cwd", "--pwd=/"]
    options += ["--pid", "--no-init"]  # so that the kernel ends all that is in it, if its first process is killed
    if os.geteuid() == 0:
        options.append("--no-privs")
    if vendor := container.vendor:
        options.append("--nv" if vendor == "nvidia" else "--rocm")
    options += [f"--bind={mount}" for mount in container.mounts]
    return ["apptainer", "exec", *options, *container.image.engine_args, container.pulled.target, *container.argv]


def _pyxis(container: Container) -> list[str]:
    """One more step of the job, on this node. It has the job's GPUs, and the node's /dev."""
    return [
        "srun",
        f"--jobid={os.environ['SLURM_JOB_ID']}",
        f"--nodelist={os.environ['SLURMD_NODENAME']}",
        f"--job-name={container.name}",
        *("--nodes=1", "--ntasks=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--quiet"),
        f"--container-image={container.pulled.target}",
        f"--container-mounts={','.join(map(str, container.mounts))}",
        *("--container-workdir=/", "--container-writable", "--no-container-mount-home", "--no-container-entrypoint"),
        *container.image.engine_args,
        *container.argv,
    ]


def _docker(container: Container) -> list[str]:
    if "rootless" in images.docker_security().stdout:
        options = ["--user=0:0"]  # which is this account
    else:  # so that what it writes to the caches belongs to this account
        options = [f"--user={os.getuid()}:{os.getgid()}", "--userns=host"]
        options += [f"--group-add={group}" for group in os.getgroups()]
        if container.vendor:
            options.append("--ulimit=memlock=-1")  # for RDMA
    if container.vendor == "nvidia":
        uuids = _gpus_of_the_job()
        options.append(f'--gpus="device={",".join(uuids)}"' if uuids else "--gpus=all")  # Docker reads it as CSV
    return _run(container, options)


def _podman(container: Container) -> list[str]:
    options = ["--user=0:0", "--group-add=keep-groups"]
    # Podman's default limits may be higher than this account can set. It lowers its own nproc to the kernel's pid_max.
    limits = {name: resource.getrlimit(kind)[1] for name, kind in _LIMITS.items()}
    most_pids = int(Path("/proc/sys/kernel/pid_max").read_text())
    if not 0 <= limits["nproc"] <= most_pids:
        limits["nproc"] = most_pids
    options += [f"--ulimit={name}={limit}" for name, limit in limits.items()]
    if container.vendor == "nvidia":
        options += [f"--device=nvidia.com/gpu={name}" for name in _gpus_of_the_job() or ["all"]]
    return _run(container, options)


def _run(container: Container, own_options: list[str]) -> list[str]:
    """What Docker and Podman have in common."""
    options = ["--rm", "--interactive", f"--name={container.name}", "--pull=never", "--stop-timeout=0"]
    options += ["--network=host", "--log-driver=none", "--no-healthcheck", "--pids-limit=-1"]
    options += ["--security-opt=label=disable"]  # SELinux would keep it from the mounts
    options += [f"--volume={mount}" for mount in container.mounts]
    # SGLang leaves its shared memory behind when it is killed. A /dev/shm of its own goes with the container.
    if not any(word.startswith("--ipc") for word in container.image.engine_args):
        options.append(f"--shm-size={os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE')}")
    if vendor := container.vendor:
        devices = sorted(_DEVICES.glob("infiniband/*"))
        options.append("--cap-add=SYS_NICE")  # without it, the seccomp profile forbids binding memory to a NUMA node
        if vendor == "amd":
            devices += [_DEVICES / "kfd", *sorted(_DEVICES.glob("dri/renderD*"))]
            options.append("--security-opt=seccomp=unconfined")
        options += [f"--device={path}" for path in devices if path.is_char_device() and os.access(path, os.W_OK)]
    python, *arguments = container.argv
    options += [*own_options, *container.image.engine_args, f"--entrypoint={python}"]
    return [container.pulled.engine, "run", *options, container.pulled.target, *arguments]


def _gpus_of_the_job() -> list[str]:
    """Docker's and Podman's containers are outside a Slurm job's limits, where `all` would include others' GPUs."""
    return [gpu.uuid for gpu in gpus.installed()] if "SLURM_JOB_ID" in os.environ else []
