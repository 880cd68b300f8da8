"""On a login node: submit, watch and cancel the job that holds a server's nodes.

Each job has a folder in the cluster's shared home, with its id, its log and its claims.
"""

from __future__ import annotations

import json
import logging
import os
import re
import secrets
import shlex
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tracemill import home
from tracemill.errors import FatalError, TracemillError, UsageError
from tracemill.launch.agent import allocation
from tracemill.launch.agent.claims import Claim, Claims, titles
from tracemill.launch.agent.environment import inherited, own_command
from tracemill.launch.agent.folder import FORMAT, locked, tail, write_json

log = logging.getLogger(__name__)

_FORGOTTEN = "ENDED"  # our word for the state of a job that Slurm no longer knows
_END_STATES = (
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "PREEMPTED",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "OUT_OF_MEMORY",
    _FORGOTTEN,
)
_CANCEL_SECONDS = 90
_SCHEDULER_SECONDS = 90  # by default it looks at every job once a minute
# A job keeps the environment that it was submitted in. Secrets reach the server through the agent instead.
_WITHHELD = re.compile(r"^(SLURM_(?!CONF$)|S(QUEUE|CANCEL|INFO)_|TRACEMILL_HOST_FOLDER)|(KEY|SECRET|PASSWORD|TOKEN)$")


@dataclass(frozen=True)
class Job:
    key: str  # the name of its folder, which is the same for each job of one launch
    id: str
    model: str
    state: str  # in Slurm's words, as is the reason
    reason: str
    hopeless: bool  # it is pending, and Slurm will never start it
    share: float  # one of `allocation.SHARES`
    waited: float  # seconds since it was submitted
    claims: list[Claim]
    log_tail: str
    nodes: dict[str, list[str]]  # once it runs: each node's name, and the command that reaches its agent
    of_other_release: bool

    @property
    def ended(self) -> bool:
        return self.state in _END_STATES

    @property
    def asks_too_much(self) -> bool:
        """Whether a limit holds it back that a smaller share of CPUs and memory may pass."""
        return self.state == "PENDING" and allocation.should_shrink(self.share, self.reason, self.hopeless)


@dataclass(frozen=True)
class JobLog:
    """The end of the log of a server that ran in a job."""

    model: str
    written: float
    tail: str


def jobs() -> list[Job]:
    """This release's jobs that are queued or running."""
    return [job for job in _active_jobs(_folders()) if not job.of_other_release]


def claimed_jobs(owner: str) -> list[Job]:
    """Those of `jobs` on which this owner has a claim. Slurm is asked about no others."""
    claimed = [folder for folder in _folders() if _claims(folder).has(owner)]
    return [job for job in _active_jobs(claimed) if not job.of_other_release]


def jobs_of_other_releases() -> list[str]:
    """What to tell the user of each job that this release can neither use nor cancel."""
    return [_how_to_cancel(job) for job in _active_jobs(_folders()) if job.of_other_release]


def _how_to_cancel(job: Job) -> str:
    return (
        f"Another release of tracemill has submitted Slurm job {job.id} for {job.model}. Once no run needs it, cancel "
        f"it with `scancel {job.id}`."
    )


def claim_job(key: str, owner: str, seconds: float | None) -> Job | None:
    """Returns the job that was submitted last under this key, which may have ended."""
    folder = home.folder("jobs", key)
    job = _job(folder)
    if job and job.of_other_release and not job.ended:
        raise FatalError(_how_to_cancel(job))
    _claims(folder).add(Claim(owner, seconds))
    return job


def renew_job_claims(key: str, owner: str, task: str, idle_timeout: float) -> None:
    # The job's nodes read the claim, and they can't see a process on this host.
    _claims(home.folder("jobs", key)).renew(Claim.of_task(task, idle_timeout, process=None), owner)


def release_job_claim(key: str, owner: str) -> None:
    """Returns at once. If no claim is left, the job then ends by itself."""
    _claims(home.folder("jobs", key)).release(owner)


def full_share(options: list[str], gpus: int) -> list[str]:
    """The options that `submit` adds at its first try."""
    return allocation.share_options(_nodes_for(gpus), gpus, allocation.SHARES[0], options, os.environ)


def _nodes_for(gpus: int) -> str:
    return _ask("sinfo", "--Node", f"--format={allocation.NODE_FORMAT}") if gpus else ""


def submit(key: str, model: str, options: list[str], gpus: int) -> None:
    """Submit a job, unless one with this key is queued or running. One that asks too much is replaced."""
    folder = home.folder("jobs", key)
    with locked(folder / ".lock"):
        last = next(iter(_active_jobs([folder])), None)
        if last and not last.asks_too_much:
            return
        name = f"tracemill-{secrets.token_hex(6)}"
        nodes = _nodes_for(gpus)
        for share in [share for share in allocation.SHARES if last is None or share < last.share]:
            sizes = allocation.share_options(nodes, gpus, share, options, os.environ)
            try:
                job_id = _sbatch([*options, *sizes], name, folder)
                break
            except UsageError:
                if not sizes:
                    raise
        saved = {"format_version": FORMAT, "id": job_id, "name": name, "model": model, "submitted": time.time()}
        write_json(folder / "job.json", saved | {"share": share if sizes else 0})
        if last:  # only now, so that no other task finds the launch without a job
            _run("scancel", last.id)
            log.info("Cancelled Slurm job %s, which was held back by %s", last.id, last.reason)
        with_sizes = f" with {' '.join(sizes)}" if sizes else ""
        log.info("Submitted Slurm job %s%s; its log is %s", job_id, with_sizes, folder / "job.log")


def _sbatch(options: list[str], name: str, folder: Path) -> str:
    """Returns the job's id."""
    on_each_node = ["srun", "--overlap", "--whole", "--cpu-bind=none", "--ntasks-per-node=1", "--kill-on-bad-exit"]
    command = [*on_each_node, *own_command("job", "run", name, str(folder))]
    script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
    ours = [f"--job-name={name}", f"--output={folder / 'job.log'}", f"--chdir={folder}", "--export=ALL"]
    answer = _run("sbatch", *options, *ours, "--no-requeue", "--parsable", given=script)
    if answer.returncode:
        said = " ".join(answer.stderr.split())
        message = f"Slurm refuses the job. {said}. Check server.launch.slurm."
        if re.search(r"Unable to contact|timed out|temporarily", said):
            raise TracemillError(message)
        raise UsageError(message)
    return answer.stdout.split()[-1].partition(";")[0]


def release_job(key: str, owner: str | None) -> None:
    """Give up this owner's claim, or with None all claims. If none is left, cancel the job and wait for its end."""
    folder = home.folder("jobs", key)
    with locked(folder / ".lock"):
        if owner:
            _claims(folder).release(owner)
        else:
            _claims(folder).release_all()
        job = _job(folder)
        if job is None or job.ended:
            return
        if job.claims:
            log.info("Slurm job %s stays for %s", job.id, titles(job.claims))
            return
        _run("scancel", job.id)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while (now := _job(folder)) and not now.ended:
            if time.monotonic() > deadline:
                raise TracemillError(f"Slurm job {job.id} is still {now.state} after scancel. Check it with squeue.")
            time.sleep(0.5)
        log.info("Cancelled Slurm job %s", job.id)


def last_logs(lines: int) -> list[JobLog]:
    """The logs are in the shared home, so they can be read after a job has lost its nodes."""
    return [
        JobLog(model=_saved(folder)["model"], written=path.stat().st_mtime, tail=tail(path, lines))
        for folder in _folders()
        for path in folder.glob("nodes/*/servers/*/server.log")
    ]


def _folders() -> list[Path]:
    return [path.parent for path in sorted(home.folder("jobs").glob("*/job.json"))]


def _claims(folder: Path) -> Claims:
    return Claims(folder / "claims")


def _saved(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "job.json").read_bytes()))


def _active_jobs(folders: list[Path]) -> list[Job]:
    return [job for job in map(_job, folders) if job and not job.ended]


def _job(folder: Path) -> Job | None:
    try:
        saved = _saved(folder)
    except FileNotFoundError:
        return None
    queued = _NOT_QUEUED if saved.get("ended") else _ask_squeue(saved["id"], saved["name"])
    waited = time.time() - saved["submitted"]
    if queued.reason == "PartitionConfig" and waited < _SCHEDULER_SECONDS:  # the scheduler will say which limit it is
        queued = queued._replace(reason="None", hopeless=False)
    step = ["srun", f"--jobid={saved['id']}", "--overlap", "--nodes=1", "--ntasks=1", "--gres=none", "--quiet"]
    attach = own_command("job", "attach", saved["name"])
    job = Job(
        key=folder.name,
        id=saved["id"],
        model=saved["model"],
        state=queued.state,
        reason=queued.reason,
        hopeless=queued.hopeless,
        share=saved.get("share", 0),
        waited=waited,
        claims=_claims(folder).live(),
        log_tail=tail(folder / "job.log", 15),
        nodes={node: [*step, f"--nodelist={node}", *attach] for node in queued.nodes},
        of_other_release=saved.get("format_version") != FORMAT,
    )
    if job.ended and not saved.get("ended"):
        with suppress(BlockingIOError), locked(folder / ".lock", wait=False):
            if _saved(folder) == saved:  # else another job has been submitted meanwhile
                write_json(folder / "job.json", saved | {"ended": True})  # so that Slurm isn't asked again
    return job


class _Queued(NamedTuple):
    """What squeue says of a job."""

    state: str
    reason: str
    nodes: list[str]
    hopeless: bool = False


_NOT_QUEUED = _Queued(_FORGOTTEN, reason="", nodes=[])


def _ask_squeue(job_id: str, name: str) -> _Queued:
    # By name as well as by id, since a cluster that has lost its state counts from 1 again.
    for line in _ask("squeue", "--states=all", f"--name={name}", "--format=%i|%T|%r|%N|%P|%D").splitlines():
        listed_id, state, reason, node_list, partition, node_count = line.split("|")
        if listed_id == job_id:
            nodes = _run("scontrol", "show", "hostnames", node_list).stdout.split() if state == "RUNNING" else []
            hopeless = state == "PENDING" and _is_hopeless(reason, partition, node_count)
            return _Queued(state, reason, nodes, hopeless)
    return _NOT_QUEUED


def _is_hopeless(reason: str, partition: str, node_count: str) -> bool:
    if "," in partition:  # the reason is that of only one of the job's partitions
        return False
    if reason != "PartitionNodeLimit":
        return allocation.never_starts(reason)
    # That reason can also mean that nodes are down or drained for now.
    rows = [line.split("|") for line in _ask("sinfo", "--Node", "--format=%R|%s").splitlines()]
    sizes = [size for name, size in rows if name == partition]  # once for each of its nodes
    return bool(sizes) and not allocation.partition_allows(int(node_count), sizes[0], total=len(sizes))


def _ask(program: str, *options: str) -> str:
    """What squeue or sinfo lists. Without --all, they leave out hidden partitions and the jobs in them."""
    answer = _run(program, "--all", "--noheader", *options)
    if answer.returncode:
        raise TracemillError(f"Slurm does not answer: {answer.stderr.strip()}")
    return answer.stdout


def _run(*command: str, given: str = "") -> subprocess.CompletedProcess[str]:
    if not shutil.which(command[0]):
        raise FatalError(
            f"There is no {command[0]} on this host's PATH. Name the cluster's login node in server.launch.ssh, and "
            "see that a command run through ssh finds Slurm there."
        )
    env = {name: value for name, value in inherited().items() if not _WITHHELD.search(name)}
    return subprocess.run(command, input=given, env=env, capture_output=True, text=True)
