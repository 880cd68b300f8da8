"""A real Slurm on the hosts of `hosts.py`: its controller on `login`, and `gpu1` and `gpu2` as its nodes."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress

import pytest

from tests.support.hosts import ADDRESSES, run
from tests.support.project import wait_for

PARTITIONS = (
    "gpu Default=YES MaxTime=60",
    "hidden Hidden=YES",
    "few-cpus MaxCPUsPerNode=10",
    "less-memory MaxMemPerNode=20000",
    "least-memory MaxMemPerNode=2000",
    "one-node MaxNodes=1",
)


class Slurm:
    def __init__(self, hosts):
        path = f"{os.environ['PATH']}:/usr/sbin"
        programs = {name: shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd", "sbatch")}
        if not all(programs.values()):
            pytest.skip("needs munge, slurmctld, slurmd and Slurm's commands")
        self._hosts, folder = hosts, hosts.folder
        self.config = folder / "slurm.conf"
        (key := folder / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{socket.gethostname()}({ADDRESSES['login']})",
            "AuthInfo": f"socket={folder}/munge.socket",
            "StateSaveLocation": folder / "slurm-state",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "slurmd-%n.pid",
            "ProctrackType": "proctrack/linuxproc",  # which loses sight of a detached process
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "DefMemPerCPU": 1000,
            "GresTypes": "gpu",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "ReturnToService": 2,
            "MpiDefault": "none",
            "MailProg": "/bin/true",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        size = "CPUs=16 RealMemory=64000 Gres=gpu:h100:4"
        lines += [f"NodeName={name} NodeAddr={ADDRESSES[name]} {size}" for name in ("gpu1", "gpu2")]
        (folder / "gres.conf").write_text("Name=gpu Type=h100 File=/dev/null,/dev/zero,/dev/full,/dev/random\n")
        self.config.write_text("\n".join([*lines, *(f"PartitionName={line} Nodes=ALL" for line in PARTITIONS), ""]))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but slurmd would look for the kind
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        hosts.daemon("login", "munged", [programs["munged"], "-F", "-f", f"--socket={folder}/munge.socket", *files])
        wait_for((folder / "munge.socket").exists)
        hosts.daemon("login", "slurmctld", [programs["slurmctld"], "-D", "-f", self.config])
        for name in ("gpu1", "gpu2"):
            hosts.daemon(name, "slurmd", [programs["slurmd"], "-D", "-N", name, "-f", self.config])
        wait_for(self._is_up)

    def _is_up(self):
        with suppress(subprocess.CalledProcessError):
            return self("sinfo", "-h", "-pgpu", "-o%D %t").split() == ["2", "idle"]

    def __call__(self, *command):
        return run(*self._hosts.inside("login"), "env", f"SLURM_CONF={self.config}", *command)

    def jobs(self):
        """The state of each that has not ended, by id."""
        return dict(line.split() for line in self("squeue", "--all", "-h", "-o%i %T").splitlines())

    def clear(self):
        self("scancel", "--user=root")
        wait_for(lambda: not self.jobs(), 60)
