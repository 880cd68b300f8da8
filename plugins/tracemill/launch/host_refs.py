"""References to the hosts that a recipe names, and the teardown, which needs neither the recipe nor storage."""

import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypedDict

from tracemill import home
from tracemill.digest import digest
from tracemill.errors import TracemillError
from tracemill.launch.agent import control, slurm
from tracemill.launch.reach.hosts import Host, HostAway, R
from tracemill.launch.reach.slurm import nodes_of
from tracemill.launch.reach.ssh import SshHost, login_of
from tracemill.recipe.connections import Connections
from tracemill.recipe.launch import Launch

log = logging.getLogger(__name__)


class HostRef(TypedDict):
    """How to reach a host. It is plain JSON without secrets, so that XCom can carry it from task to task."""

    ssh: str | None  # with neither this nor a connection, it is the worker's own host
    connection: str | None
    config: str | None
    python: str | None
    slurm: bool  # it is a login node


THIS_HOST = HostRef(ssh=None, connection=None, config=None, python=None, slurm=False)


def host_refs_of(launch: Launch | None) -> list[HostRef]:
    """The recipe's remote hosts, or its login node. A plain launch on the worker's own host has neither."""
    if launch is None or not (launch.ssh or launch.slurm):
        return []

    def ref(ssh: str | None = None, connection: str | None = None) -> HostRef:
        is_login = launch.slurm is not None
        return HostRef(ssh=ssh, connection=connection, config=launch.ssh_config, python=launch.python, slurm=is_login)

    if not launch.ssh:
        return [ref()]
    return [ref(ssh=host) if isinstance(host, str) else ref(connection=host.connection) for host in launch.ssh]


def host_at(ref: HostRef, connections: Connections) -> Host:
    """The host connects at its first call, and has to be closed."""
    if ref["connection"]:
        return SshHost(connections.ssh_login(ref["connection"]), ref["config"], ref["python"])
    if ref["ssh"]:
        return SshHost(login_of(ref["ssh"]), ref["config"], ref["python"])
    return Host()


def at_each(
    refs: Sequence[HostRef], connections: Connections, work: Callable[[HostRef, Host], R]
) -> list[R | TracemillError]:
    """Do the work on all these hosts at once, so that a host that is away holds up no other."""

    def at(ref: HostRef) -> R | TracemillError:
        try:
            with closing(host_at(ref, connections)) as host:
                return work(ref, host)
        except TracemillError as error:
            return error

    with ThreadPoolExecutor(max(1, len(refs))) as pool:
        return list(pool.map(at, refs))


def release_servers(owner: str, refs: Sequence[HostRef], connections: Connections, keep_jobs: bool = False) -> None:
    """Give up this owner's claims on this host and on those, and stop each server that has no other claim."""
    control.release(owner)
    for error in at_each(refs, connections, partial(_release, owner, keep_jobs)):
        if error:
            raise error


def _release(owner: str, keep_jobs: bool, ref: HostRef, host: Host) -> None:
    try:
        jobs = host.call(slurm.claimed_jobs, owner) if ref["slurm"] else []
        host.call(control.reports, 0)  # only to connect
    except TracemillError as error:  # which must not keep what was generated from being published
        log.warning("%s A server that is still up there stops after server.idle_timeout.", error)
        return
    for job in jobs:
        for node in nodes_of(job, host):
            with suppress(HostAway), closing(node):
                node.call(control.release, owner)
        if not keep_jobs:
            host.call(slurm.release_job, job.key, owner)
    with suppress(HostAway):
        host.call(control.release, owner)
        if not _runs_anything(ref, host):
            forget(ref)


def _runs_anything(ref: HostRef, host: Host) -> bool:
    if not ref["slurm"]:
        ours = any(report.running for report in host.call(control.reports, 0))
        return ours or bool(host.call(control.servers_of_other_releases))
    try:
        return bool(host.call(slurm.jobs) or host.call(slurm.jobs_of_other_releases))
    except TracemillError:  # Slurm's silence about other data sets' jobs must not fail this teardown
        return True


def remember(ref: HostRef) -> None:
    """So that `tracemill server status` and `stop` find this host's servers without a recipe."""
    with suppress(OSError):
        home.replace_file(_note(ref), json.dumps(ref).encode())


def forget(ref: HostRef) -> None:
    _note(ref).unlink(missing_ok=True)


def remembered() -> list[HostRef]:
    return [json.loads(path.read_bytes()) for path in sorted(home.folder("places").glob("*.json"))]


def _note(ref: HostRef) -> Path:
    return home.folder("places") / f"{digest(ref['ssh'], ref['connection'], ref['config'], ref['slurm'])}.json"
