"""Start, watch and stop this host's servers. Every call here can be repeated safely, by any number of workers."""

from __future__ import annotations

import json
import logging
import os
import random
import secrets
import signal
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from tracemill import home
from tracemill.errors import FatalError, Stopped, TracemillError
from tracemill.launch.agent import diagnosis, gpus, network, processes
from tracemill.launch.agent.claims import Claim, titles
from tracemill.launch.agent.environment import Interpreter, own_command
from tracemill.launch.agent.folder import (
    Command,
    ServerFolder,
    State,
    host_lock,
    locked,
    supervisors_of_other_releases,
    tail,
    write_json,
)
from tracemill.launch.agent.processes import Process
from tracemill.launch.agent.supervisor import GRACE_SECONDS, stop_server

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """One of a server's processes, as its host sees it now."""

    identity: str
    state: State | None
    running: bool  # whether its supervisor runs
    ready: bool
    claims: list[Claim]
    log: str
    log_written: float
    log_tail: str
    api_key: str | None = field(repr=False)  # None unless it runs
    stage: str = "starting"  # how far it is, while it is not ready


@dataclass(frozen=True)
class Obstacle:
    """What keeps a process from starting for now."""

    text: str
    ours: bool  # it is another of tracemill's servers, whose turn will end


def default_key() -> str:
    """The API key if the user has set none. It is made once for each home, so that clients outlast a restart."""
    path = home.folder("keys") / "api-key"
    with locked(path.with_name(".lock")):
        if not (path.exists() and path.read_text().strip()):  # a crash of the host can leave a new file empty
            home.replace_file(path, secrets.token_hex(24).encode())
        return path.read_text().strip()


def reports(lines: int) -> list[Report]:
    """A report on each process that was launched here, with so many lines of its log."""
    return [_report(folder, lines) for folder in ServerFolder.launched()]


def _report(folder: ServerFolder, lines: int) -> Report:
    state = folder.state()
    if state and state.running:
        running = True
        ready = state.phase == "ready" and state.server is not None and state.server.alive()
    else:
        running = ready = False
        state = folder.state()  # the supervisor may have saved its last words since the first reading
    return Report(
        identity=folder.identity,
        state=state,
        running=running,
        ready=ready,
        claims=folder.claims.live(),
        log=str(folder.log),
        log_written=folder.log.stat().st_mtime if folder.log.exists() else 0,
        log_tail=tail(folder.log, lines) if lines else "",
        api_key=folder.key() if running else None,
        stage=diagnosis.stage(folder.log) if lines and not ready else "starting",
    )


def servers_of_other_releases() -> list[str]:
    """What to tell the user of each server that this release can neither use nor stop."""
    return [
        "A server that another release of tracemill has started is still running. Once no run needs it, stop it with "
        f"`kill {supervisor.pid}` on its host."
        for supervisor in supervisors_of_other_releases()
    ]


def claim(identity: str, owner: str, seconds: float | None) -> Report:
    with host_lock():  # so that a supervisor that has found no claim has said so by now
        folder = ServerFolder(identity)
        folder.claims.add(Claim(owner, seconds))
        return _report(folder, lines=50)


def renew_claims(identity: str, owner: str, task: str, idle_timeout: float, progressed: bool) -> Report:
    """Renew a task's claim and its data set's. Progress resets the limit on restarts."""
    folder = ServerFolder(identity)
    # This process is the task itself, or an agent that ends with the task's link.
    folder.claims.renew(Claim.of_task(task, idle_timeout, Process.of(os.getpid())), owner)
    if progressed:
        with suppress(OSError):
            folder.progress.touch()
    return _report(folder, lines=0)


def release_claims(identity: str, owners: list[str]) -> None:
    """Returns at once. If no claim is left, the supervisor then stops the server."""
    folder = ServerFolder(identity)
    for owner in owners:
        folder.claims.release(owner)


def restart(identity: str, start_id: str, why: str) -> None:
    write_json(ServerFolder(identity).restart, {"start_id": start_id, "why": why})


def free_ports(host: str, count: int) -> int:
    """The first of `count` free ports in a row.

    They are chosen at random, since SGLang binds them minutes later and another launch may be choosing too.
    """
    promised: set[int] = set()
    for folder in ServerFolder.launched():
        state = folder.state()
        if state and state.running:
            promised.update(state.command.ports)
            promised.update(state.command.all_ports.values())
    for first in random.sample(range(30000, 32000), 50):
        if all(port not in promised and network.port_is_free(host, port) for port in range(first, first + count)):
            return first
    raise FatalError(f"Cannot listen on {host}. Check server.launch.host.")


def obstacle(identity: str, host: str, ports: list[int], gpu_uuids: list[str]) -> Obstacle | None:
    """What keeps a process from these ports and GPUs for now. A stranger on a port is an error."""
    with host_lock():
        return _obstacle(identity, host, ports, gpu_uuids)


def _obstacle(identity: str, host: str, ports: list[int], gpu_uuids: list[str]) -> Obstacle | None:
    for folder in ServerFolder.launched():
        state = folder.state()
        if state is None:
            continue
        if not state.running:
            _clear_remains(folder, state)
        elif folder.identity == identity:
            return None  # the process runs already, so the ports and GPUs are its own
        elif set(state.command.ports) & set(ports) or set(state.command.gpus) & set(gpu_uuids):
            users = titles(folder.claims.live()) or "nothing, and stopping"
            return Obstacle(f"{state.command.model} is in use by {users}", ours=True)
    for port in ports:
        if not network.port_is_free(host, port):
            raise FatalError(network.port_taken(host, port))
    holders = gpus.occupied(gpu_uuids)
    return Obstacle(holders, ours=False) if holders else None


def start(
    identity: str, command: Command, interpreter: Interpreter, api_key: str, stop: threading.Event
) -> Obstacle | None:
    """Start a process unless it runs already. A process that follows an earlier start of its head is replaced."""
    with host_lock():
        folder = ServerFolder(identity)
        state = folder.state()
        if state and state.running:
            if (state.command.follows or 0) >= (command.follows or 0):
                return None
            _end([folder], announce=False)
        if found := _obstacle(identity, command.host, command.ports, command.gpus):
            return found
        if stop.is_set():  # the lock and nvidia-smi can take a while
            raise Stopped
        log.info("Starting %s on %s; its log is %s", command.program, command.url, folder.log)
        if command.follows is None or not state:  # a follower's log goes on through restarts, as its head's does
            home.replace_file(folder.log, b"")
        _start_supervisor(folder, command, interpreter, api_key)
        return None


def _start_supervisor(folder: ServerFolder, command: Command, interpreter: Interpreter, api_key: str) -> None:
    with folder.log.open("ab") as output:
        supervisor = subprocess.Popen(
            own_command("supervisor", folder.identity),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            umask=0o077,  # SGLang's processes talk through sockets in /tmp and files in /dev/shm
        )
    assert supervisor.stdin
    with supervisor.stdin:
        folder.save(State(command, Process.of(supervisor.pid), phase="starting"))
        image = asdict(interpreter.image) if interpreter.image else None
        given = {"env": interpreter.environment(), "api_key": api_key, "image": image}
        supervisor.stdin.write(json.dumps(given).encode())
    threading.Thread(target=supervisor.wait, daemon=True).start()  # leave no zombie


def release(owner: str) -> None:
    """Give up this owner's claims, and stop each server that has no other."""
    with host_lock():
        unwanted = []
        for folder in ServerFolder.launched():
            if not folder.claims.has(owner):
                continue
            folder.claims.release(owner)
            others = folder.claims.live()
            state = folder.state()
            if not others:
                unwanted.append(folder)
            elif state and state.running:
                log.info("%s stays up for %s", state.command.title, titles(others))
        _end(unwanted)


def end(identities: list[str] | None = None) -> None:
    """Stop these processes, or all, whoever has a claim on them."""
    with host_lock():
        folders = [folder for folder in ServerFolder.launched() if identities is None or folder.identity in identities]
        _end(folders)
        for folder in folders:
            folder.claims.release_all()


def _end(folders: list[ServerFolder], announce: bool = True) -> None:
    """Stop these processes together, and make sure that they are gone and their ports are free."""
    states = {folder: state for folder in folders if (state := folder.state())}
    running = [state for state in states.values() if state.running]
    _signal_supervisors(running, signal.SIGTERM, patience=GRACE_SECONDS + 10)
    _signal_supervisors(running, signal.SIGKILL, patience=5)
    for folder, state in states.items():
        _clear_remains(folder, folder.state() or state)
    for state in running:
        if state.phase == "ready":  # before that, a stranger may have had the port all along
            _require_free_ports(state.command)
        if announce:
            log.info("Stopped %s on %s", state.command.title, state.command.url)


def _signal_supervisors(states: list[State], number: int, patience: float) -> None:
    """Signal the supervisors that still run, and wait for them to end."""
    for state in states:
        if state.running:
            processes.send(state.supervisor.pid, number)
    deadline = time.monotonic() + patience
    while any(state.running for state in states) and time.monotonic() < deadline:
        time.sleep(0.05)


def _require_free_ports(command: Command) -> None:
    for port in command.ports:
        if not network.port_is_free(command.host, port):
            taken = network.port_taken(command.host, port)
            raise TracemillError(f"SGLang has stopped, but its port is not free. {taken}")


def _clear_remains(folder: ServerFolder, state: State) -> None:
    """End what a dead supervisor has left running. This is done only once, since the pid may be reused later."""
    if state.phase in ("stopped", "failed"):
        return
    if survivors := stop_server(state, grace=0):
        names = ", ".join(survivors)
        raise TracemillError(f"SGLang survived SIGKILL: {names}. The GPU driver may be stuck; check the host.")
    folder.key_file.unlink(missing_ok=True)
    folder.save(replace(state, phase="stopped"))
