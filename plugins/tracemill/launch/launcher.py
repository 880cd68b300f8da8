"""Start or adopt one server's processes, and keep them up while a task uses them."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tracemill.digest import digest
from tracemill.errors import FatalError, Stopped, TracemillError
from tracemill.launch.address import Address
from tracemill.launch.agent import control
from tracemill.launch.agent.control import Obstacle, Report
from tracemill.launch.agent.folder import Command, State
from tracemill.launch.agent.network import authority, reachable
from tracemill.launch.plan.process import PlannedProcess
from tracemill.launch.plan.topology import PlannedServer, Topology
from tracemill.launch.preparation import Preparation
from tracemill.launch.reach.hosts import Host, HostAway, Route
from tracemill.launch.waiting import Waiting

log = logging.getLogger(__name__)

_RENEW_SECONDS = 1.0
_AWAY_SECONDS = 5.0  # between two tries to renew on a host that doesn't answer
_EAGER_SECONDS = 10.0  # for so long, a start is looked at more often
_ANOTHER_KEY = (
    "The running server was started with another API key than yours, so that key is used. After "
    "`tracemill server stop`, its next start takes yours."
)


@dataclass(frozen=True)
class Task:
    """The task that wants a server."""

    name: str  # the owner of its own claim
    owner: str  # the owner of the claim that outlasts it, which is usually its data set
    idle_timeout: float
    api_key: str | None = field(repr=False)  # for a server that it starts. None: the default key of the head's host


class Launcher:
    """Looks after one server for one task.

    Any number of launchers, on any workers, may look after the same server at once. They agree through the head's
    state: it has all the ports, and each other process follows one of the head's starts and takes the head's key.
    """

    def __init__(
        self,
        topology: Topology,
        server: PlannedServer,
        *,
        replica: int,
        hosts: Sequence[Host],
        preparation: Preparation,
        task: Task,
    ) -> None:
        self._topology = topology
        self._server = server
        self._hosts = hosts
        self._preparation = preparation
        self._task = task
        self._head = server[0]
        self._head_host = hosts[self._head.host]
        self._followers = server[1:]
        self._fixed_ports = topology.fixed_ports(server, replica)
        self._paths: dict[int, dict[str, str]] = {}  # of the model on each host, once they are prepared
        self._blocked_since: float | None = None  # by a stranger on the GPUs
        self._route: Route | None = None
        self._renewer: threading.Thread | None = None
        self._new_progress = threading.Event()  # that the supervisors have not been told of
        self._closed = threading.Event()
        self._warned_of_key = False
        self.has_progressed = False

    def ensure(self, waiting: Waiting, revive: bool) -> Address:
        """Adopt this server or start it, and wait until it is ready.

        Without `revive`, a server that its supervisor has given up on is an error, not a reason to begin anew.
        """
        self._begin_renewing()
        started = False
        began = time.monotonic()
        while not waiting.stop.is_set():
            reports = self.claim(self._task.owner, self._task.idle_timeout)
            head = reports[0].state
            if head and (reports[0].running or head.phase == "failed"):
                waiting.note(head)
            if head and reports[0].running:
                if all(report.ready and _follows(report, head) for report in reports):
                    return self._address(reports)
                if head.phase == "starting":  # if a start that we wait for fails, that is our failure too
                    revive = False
                news = self._start_followers(head, reports, waiting.stop) or self._loading_news(reports)
            elif head and not revive and (head.phase == "failed" or started):
                self._stop_followers()
                last_lines = "\n".join(reports[0].log_tail.splitlines()[-15:])
                why = head.error or f"The server was stopped:\n{last_lines}"
                raise TracemillError(self._head_host.said(why))
            else:
                news = self._start_head(waiting.stop)
                started = not news
                if started:
                    revive = False
            eager = not self._blocked_since and time.monotonic() - began < _EAGER_SECONDS
            waiting.pause(news, 0.2 if eager else 1.0)
        raise Stopped

    def claim(self, owner: str, seconds: float | None) -> list[Report]:
        """Returns a report on each process, the head's first."""
        return [self._host(process).call(control.claim, process.identity, owner, seconds) for process in self._server]

    def close(self, release: bool) -> None:
        """Give up the task's claim, and with `release` the data set's too."""
        self._closed.set()
        self._new_progress.set()  # wakes the renewer
        if self._route:
            self._route.close()
        if self._renewer is None:
            return
        self._renewer.join(1)  # it takes longer on a link that has died, where the task's claim ends with the agent
        owners = [self._task.name, self._task.owner] if release else [self._task.name]
        for process in self._server:
            self._host(process).tell(control.release_claims, process.identity, owners)

    def _host(self, process: PlannedProcess) -> Host:
        return self._hosts[process.host]

    def _start_head(self, stop: threading.Event) -> str:
        """Returns what there is to wait for, or nothing if the head has been started."""
        if self._fixed_ports:
            self._obstacle(self._fixed_ports)  # a stranger on a port fails here, before anything slow
        self._prepare(stop)
        ports = self._fixed_ports or self._free_ports()
        obstacle = self._obstacle(ports)
        if obstacle is None:
            obstacle = self._start(self._head, ports, stop, follows=None, key=self._own_key())
        return self._wait_news(obstacle)

    def _start_followers(self, head: State, reports: list[Report], stop: threading.Event) -> str:
        """Start the processes that the head's present start lacks. Returns what there is to wait for, if anything."""
        if head.phase == "stopping" or not head.began or self._restart_if_broken(reports):
            return ""
        for process, report in zip(self._followers, reports[1:], strict=True):
            if _follows(report, head):
                continue
            self._prepare(stop)
            obstacle = self._start(process, head.command.all_ports, stop, follows=head.began, key=self._key(reports[0]))
            if news := self._wait_news(obstacle):
                return news
        return ""

    def _start(
        self, process: PlannedProcess, ports: dict[str, int], stop: threading.Event, *, follows: float | None, key: str
    ) -> Obstacle | None:
        topology = self._topology
        own_ports = [ports[name] for name in process.ports]
        command = Command(
            model=topology.model.path,
            argv=topology.argv(self._server, process, ports, self._paths[process.host]),
            host=process.bind,
            port=own_ports[0],
            gpus=_gpu_uuids(process),
            ready_timeout=topology.launch.ready_timeout,
            hang_timeout=topology.hang_timeout,
            max_restarts=topology.launch.max_restarts,
            role=process.role,
            more_ports=own_ports[1:],
            all_ports=ports,
            follows=follows,
        )
        host = self._host(process)
        # Preparing takes long, and a teardown may have released the claim meanwhile.
        host.call(control.claim, process.identity, self._task.owner, self._task.idle_timeout)
        return host.call(control.start, process.identity, command, process.interpreter, key, stop)

    def _own_key(self) -> str:
        return self._task.api_key or self._head_host.default_key()

    def _key(self, head: Report) -> str:
        """The key that the running server requires, whichever task started it."""
        if head.api_key is None:  # it has stopped this instant
            return self._own_key()
        if self._task.api_key not in (None, head.api_key) and head.ready and not self._warned_of_key:
            self._warned_of_key = True
            log.warning("%s", self._head_host.said(_ANOTHER_KEY))
        return head.api_key

    def _restart_if_broken(self, reports: list[Report]) -> bool:
        """If the server has lost a process, tell the head to restart, since the head counts the restarts."""
        head = reports[0].state
        if head is None or not reports[0].running:
            return False
        for process, report in zip(self._followers, reports[1:], strict=True):
            if report.state and _follows(report, head) and not report.running:
                why = self._host(process).said(report.state.error or f"The {process.role} process was stopped.")
                self._head_host.call(control.restart, self._head.identity, head.start_id, why)
                return True
        return False

    def _stop_followers(self) -> None:
        for process in self._followers:
            with suppress(HostAway):
                self._host(process).call(control.end, [process.identity])

    def _prepare(self, stop: threading.Event) -> None:
        if self._paths:
            return
        self._preparation.check_fit()
        last_on_each_host = {process.host: process for process in self._server}  # which is never the router
        self._paths = {index: self._preparation.fetch(process, stop) for index, process in last_on_each_host.items()}

    def _free_ports(self) -> dict[str, int]:
        ports: dict[str, int] = {}
        for index, host in enumerate(self._hosts):
            processes = [process for process in self._server if process.host == index]
            names = [name for process in processes for name in process.ports]
            first = host.call(control.free_ports, processes[0].bind, len(names))
            ports |= {name: first + offset for offset, name in enumerate(names)}
        return ports

    def _obstacle(self, ports: dict[str, int]) -> Obstacle | None:
        """The first obstacle of any process. All are asked for, since a stranger on any port is an error."""
        obstacles = []
        for process in self._server:
            own_ports = [ports[name] for name in process.ports]
            host = self._host(process)
            obstacles.append(
                host.call(control.obstacle, process.identity, process.bind, own_ports, _gpu_uuids(process))
            )
        return next(filter(None, obstacles), None)

    def _wait_news(self, obstacle: Obstacle | None) -> str:
        """What to say of an obstacle. Our own servers are waited for without end, and a stranger for `gpu_wait`."""
        if obstacle is None or obstacle.ours:
            self._blocked_since = None
            return f"Waiting for our turn: {obstacle.text}" if obstacle else ""
        if self._blocked_since is None:
            self._blocked_since = time.monotonic()
        patience = self._topology.launch.gpu_wait
        if time.monotonic() - self._blocked_since > patience:
            self._blocked_since = None
            raise TracemillError(
                f"{obstacle.text}, and has for {patience:.0f} s. End that job, choose other GPUs with "
                "CUDA_VISIBLE_DEVICES in server.launch.env, or raise server.launch.gpu_wait."
            )
        return f"Waiting for the GPUs: {obstacle.text}"

    def _loading_news(self, reports: list[Report]) -> str:
        """How far the last unready process is. The head waits for the others, so its log tells the least."""
        index = max((index for index, report in enumerate(reports) if not report.ready), default=0)
        process = self._server[index]
        which = "SGLang" if process.role == "server" else f"SGLang ({process.role})"
        if host_name := self._host(process).name:
            which += f" on {host_name}"
        return f"Waiting for {which}: {reports[index].stage}"

    def _address(self, reports: list[Report]) -> Address:
        key = self._key(reports[0])
        states = [report.state for report in reports if report.state]
        commands = [state.command for state in states if state.command.role != "rank"]  # those that answer requests
        route = self._route_to(commands)
        host_name = self._head_host.name
        addresses = []
        for command, via in zip(commands, route.urls, strict=True):
            url = f"http://{authority(host_name, command.port)}" if host_name else command.url
            addresses.append(Address(url, key, via=via, role=command.role))
        return replace(
            addresses[0],
            start_id=states[0].start_id if len(states) == 1 else digest([state.start_id for state in states]),
            image=", ".join(sorted({state.image for state in states if state.image})) or None,  # nodes may differ
            sides=tuple(addresses[1:]),
            note_progress=self._note_progress,
        )

    def _route_to(self, commands: list[Command]) -> Route:
        listens_everywhere = self._head.bind != reachable(self._head.bind)
        if self._topology.launch.slurm and listens_everywhere:  # the route ends on the login node, not on this node
            targets = [(self._head.survey.address, command.port) for command in commands]
        else:
            targets = [(reachable(command.host), command.port) for command in commands]
        if self._route:
            if self._route.works and self._route.targets == targets:
                return self._route
            self._route.close()
            self._route = None
        self._route = self._head_host.route(targets)
        return self._route

    def _note_progress(self) -> None:
        self.has_progressed = True
        self._new_progress.set()

    def _begin_renewing(self) -> None:
        if self._renewer is None:
            self._renew(progressed=False)
            self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
            self._renewer.start()

    def _keep_renewing(self) -> None:
        """Progress is passed on sooner than a renewal is due, so that it counts if a crash comes right after it."""
        while not self._closed.wait(_RENEW_SECONDS / 4):
            progressed = self._new_progress.wait(min(_RENEW_SECONDS, self._task.idle_timeout / 4))
            self._new_progress.clear()
            if self._closed.is_set():
                return
            try:
                self._renew(progressed)
            except FatalError:
                return  # to repeat a login that is refused would only get us banned
            except (TracemillError, OSError):
                self._closed.wait(_AWAY_SECONDS)

    def _renew(self, progressed: bool) -> None:
        task = self._task
        reports = [
            self._host(process).call(
                control.renew_claims, process.identity, task.owner, task.name, task.idle_timeout, progressed
            )
            for process in self._server
        ]
        self._restart_if_broken(reports)


def _follows(report: Report, head: State) -> bool:
    """Whether this process is the head, or belongs to the head's present start."""
    return report.state is not None and report.state.command.follows in (None, head.began)


def _gpu_uuids(process: PlannedProcess) -> list[str]:
    return [gpu.uuid for gpu in process.gpus]
