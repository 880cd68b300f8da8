"""How much of a node a Slurm job asks for beside its GPUs, and what a pending job's reason says about that."""

from __future__ import annotations

import re
from collections.abc import Mapping

# Of the CPUs and memory that go with the job's GPUs, in the order in which they are tried. With 0, the cluster decides.
# Only a submission tells which is allowed: `sbatch --test-only` ignores a QOS's limits, and fails on drained nodes.
SHARES = (1, 0.5, 0.25, 0)
NODE_FORMAT = "%P|%c|%m|%G"

_LEAST_MIB = 1024  # a cluster that doesn't count memory gives each node 1 MiB
_OWN_CPUS = re.compile(r"--(cpus-per-|mincpus|exclusive|tres-per-task|ntasks(?!-per-node=1$))")
_OWN_MEMORY = re.compile(r"--mem(=|-per-)")
_NEVER_STARTS = re.compile(
    r"Partition(TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed|DependencyNeverSatisfied"
    r"|MaxMemPerLimit|(QOS|Assoc)Max\w+Per(Job|Node)|QOSMin"
)
_TOO_LARGE = re.compile(r"(?!QOSMin)\w*(Cpu|CPU|Mem|Billing)|PartitionConfig|BadConstraints")


def share_options(nodes: str, gpus: int, share: float, options: list[str], env: Mapping[str, str]) -> list[str]:
    """The options that ask for this share, where neither the user's options nor sbatch's variables ask already.

    `nodes` is what sinfo says in `NODE_FORMAT`. The smallest node that has the GPUs counts, so that any can be given.
    """
    partitions = _partitions(options, env)
    cpus = []
    memory = []
    for line in nodes.splitlines():
        partition, node_cpus, node_mib, gres = line.split("|")
        is_wanted = partition.rstrip("*") in partitions if partitions else partition.endswith("*")
        node_gpus = sum(int(count) for count in re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)", gres))
        if is_wanted and node_gpus >= gpus > 0:
            cpus.append(int(int(node_cpus) * share * gpus / node_gpus))
            memory.append(int(int(node_mib) * share * gpus / node_gpus))
    given = options + [name.replace("SBATCH_", "--").replace("_", "-").lower() for name in env]
    ours = []
    if min(cpus, default=0) > 1 and not any(map(_OWN_CPUS.match, given)):
        ours.append(f"--cpus-per-task={min(cpus)}")
    if min(memory, default=0) >= _LEAST_MIB and not any(map(_OWN_MEMORY.match, given)):
        ours.append(f"--mem={min(memory)}M")
    return ours


def _partitions(options: list[str], env: Mapping[str, str]) -> list[str]:
    """Empty for the cluster's default."""
    named = [option.partition("=")[2] for option in options if option.startswith("--partition=")]
    names = named[-1] if named else env.get("SBATCH_PARTITION", "")
    return names.split(",") if names else []


def never_starts(reason: str) -> bool:
    return bool(_NEVER_STARTS.match(reason))


def partition_allows(nodes: int, sizes: str, total: int) -> bool:
    """`sizes` is the partition's range of job sizes as sinfo gives it, such as `1`, `2-8` or `1-infinite`."""
    least, _, most = sizes.partition("-")
    if most == "infinite":
        return int(least) <= nodes <= total
    return int(least) <= nodes <= min(total, int(most or least))


def should_shrink(share: float, reason: str, hopeless: bool) -> bool:
    """Whether a pending job should make way for one with the next share.

    A limit on all of a user's or a group's jobs may lift by itself, so it is no reason to ask for nothing.
    """
    floor = SHARES[-1] if hopeless else SHARES[-2]
    return share > floor and bool(_TOO_LARGE.match(reason))
