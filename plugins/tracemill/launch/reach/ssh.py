"""Hosts that the system's ssh reaches, so that the user's config, keys, agent and jump hosts all work."""

import base64
import io
import json
import os
import re
import secrets
import selectors
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from tracemill import scratch
from tracemill.errors import FatalError, TracemillError, UsageError
from tracemill.launch.agent.network import authority
from tracemill.launch.reach.hosts import HostAway, Route, piped
from tracemill.launch.reach.link import LinkedHost, end_command, written
from tracemill.launch.reach.master import Master, running_master
from tracemill.recipe.connections import SshLogin

_PACKAGE = Path(scratch.__file__).parent
_AGENT_NEEDS = ("errors.py", "home.py", "scratch.py", "model/weight_files.py")
_OPTIONS = (
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "ExitOnForwardFailure=no",
    "RemoteCommand=none",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ControlPath=none",  # the user's shared connection is used only as a `Master`
)
# The remote shell sees only this and quoted words. All else travels on standard input.
_START = 'for p in "$0" python3 python; do command -v "$p" >/dev/null && exec "$p" -c "$1"; done; exit 127'
_READ_BOOTSTRAP = "import base64, sys; exec(base64.b64decode(sys.stdin.buffer.readline()))"
_TUNNEL_SECONDS = 60
_CANCEL_SECONDS = 5
_TUNNEL_OPEN = "tunnel-open"
_MOST_REQUESTS = 900  # on one connection: sshd holds a file for each, and its usual limit is 1,024


def login_of(destination: str) -> SshLogin:
    """From `host`, `user@host` or `user@host:port`."""
    user, _, host = destination.rpartition("@")
    port = None
    if with_port := re.fullmatch(r"(.*):(\d+)", host):
        host = with_port[1]
        port = int(with_port[2])
    return SshLogin(host.strip("[]"), user or None, port)


class SshHost(LinkedHost):
    def __init__(self, login: SshLogin, config: str | None, python: str | None) -> None:
        super().__init__(login.host)
        if not shutil.which("ssh"):
            raise FatalError("server.launch.ssh needs the program ssh on this worker. Install OpenSSH's client.")
        self._python = (python or "python3").removeprefix("~/")  # a command begins in the home folder
        self._files = ExitStack()
        self._opening_tunnel = threading.Lock()
        self._env = dict(os.environ) | {"SSH_ASKPASS_REQUIRE": "never"}
        self._by_hand = ["ssh"]  # the command as a user would type it
        if config:
            self._by_hand += ["-F", config]
        if login.port:
            self._by_hand += ["-p", str(login.port)]
        if login.user:
            self._by_hand += ["-l", login.user]
        options = [*self._credentials(login), *_OPTIONS]
        self._ssh = [*self._by_hand, "-T", *(f"-o{option}" for option in options)]

    def _credentials(self, login: SshLogin) -> list[str]:
        """The options for an Airflow connection. ssh takes a key only from a file, and a password from a program."""
        options = [f'IdentityFile="{login.key_file}"'] if login.key_file else []
        folder = self._files.enter_context(scratch.folder())

        def private(name: str, text: str, mode: int = 0o600) -> Path:
            path = folder / name
            path.touch(mode=mode)
            path.write_text(text.strip().replace("\r\n", "\n") + "\n")
            return path

        if login.private_key:
            options += [f'IdentityFile="{private("key", login.private_key)}"']
        if login.host_key:
            key = login.host_key.strip()
            if " " not in key:  # Airflow takes a key without a type for an RSA key
                key = f"ssh-rsa {key}"
            known = private("known_hosts", f"* {key}")
            options += [f'UserKnownHostsFile="{known}"', f"GlobalKnownHostsFile={os.devnull}"]
        if login.host_key or login.password:
            options += ["StrictHostKeyChecking=yes"]
        if not login.password:
            return [*options, "BatchMode=yes"]
        asker = private("askpass", '#!/bin/sh\nprintf "%s\\n" "$TRACEMILL_SSH_PASSWORD"', mode=0o700)
        self._env |= {"SSH_ASKPASS": str(asker), "SSH_ASKPASS_REQUIRE": "force"}
        self._env |= {"TRACEMILL_SSH_PASSWORD": login.password}
        return [*options, "NumberOfPasswordPrompts=1"]

    def master(self) -> Master | None:
        return running_master(self._by_hand, self.name)

    def _own_connection(self, command: Sequence[str], forwards: Sequence[str] = ()) -> list[str]:
        # Forwards in the user's config would clash between our connections. Beside ours, they may fail.
        options = [f"-L{forward}" for forward in forwards] or ["-oClearAllForwardings=yes"]
        return [*self._ssh, *options, "--", self.name, shlex.join(command)]

    def _python_from_stdin(self) -> list[str]:
        return ["sh", "-c", _START, self._python, _READ_BOOTSTRAP]

    def spawn(self, command: Sequence[str], errors: Any) -> subprocess.Popen[bytes]:
        master = self.master()
        if master is None:
            return piped(self._own_connection(command), self._env, errors)
        token = secrets.token_hex(16)
        relay = base64.b64encode((_PACKAGE / "launch/agent/scripts/relay.py").read_bytes()).decode()
        order = json.dumps({"token": token, "command": list(command)})
        relayed = master.relayed(shlex.join(self._python_from_stdin()), otherwise=self._own_connection(command))
        process = piped(relayed, self._env | {"TRACEMILL_RELAY": f"{relay}\n{order}"}, errors)
        assert process.stdin
        process.stdin.write(f"{token}\n".encode())  # it leaves with the caller's first words
        return process

    def spawn_tunnel(self, forwards: Sequence[str], master: Master | None, errors: Any) -> subprocess.Popen[bytes]:
        if master:
            return piped(master.tunnel(forwards, _TUNNEL_OPEN), self._env, errors)
        keep_open = ["sh", "-c", f"echo {_TUNNEL_OPEN}; exec cat >/dev/null"]
        return piped(self._own_connection(keep_open, forwards), self._env, errors)

    def open(self, errors: IO[bytes]) -> tuple[subprocess.Popen[bytes], bytes]:
        return self.spawn(self._python_from_stdin(), errors), _agent()

    def explain(self, status: int | None, said: str) -> TracemillError:
        by_hand = shlex.join([*self._by_hand, self.name])
        lines = said.strip().splitlines() or [f"status {status}"]
        if "HOST IDENTIFICATION HAS CHANGED" in said:
            return FatalError(
                f"The host key of {self.name} is not the one on record. If the machine was set up anew, remove the "
                f"old key as `{by_hand}` tells you to, and accept the new one. If not, someone may be in between."
            )
        if "Host key verification failed" in said:
            return FatalError(
                f"The host key of {self.name}, or of its jump host, is not known. As the worker's user, run "
                f"`{by_hand}` once and accept the key after checking it, or put it in the connection's host_key."
            )
        if "administratively prohibited" in said or "Stdio forwarding request failed" in said:
            return FatalError(
                f"The sshd on {self.name} refuses to forward ports. Set AllowTcpForwarding to yes or local in its "
                "sshd_config, and see that neither PermitOpen nor the key in authorized_keys restricts it."
            )
        if "Session open refused" in said and "Permission denied (" in said:
            return FatalError(
                f"Your shared connection to {self.name} has no session free (sshd's MaxSessions), and a new login is "
                "refused. Close one of the shells or commands that use the connection."
            )
        if refusal := re.search(r".*(Permission denied \(|Too many authentication failures).*", said):
            return FatalError(
                f"{self.name} refuses the login ({refusal[0].strip()}). `{by_hand}` must work for the worker's user "
                "without asking anything: add its key there with ssh-copy-id, or load the key into ssh-agent."
            )
        if re.search(r"[Bb]ad configuration option|Can't open user config file|Bad owner or permissions", said):
            return UsageError(f"ssh can't use its config: {lines[0].strip()}. Correct it, or server.launch.ssh_config.")
        if own := re.search(r"^tracemill: (.*)", said, re.M):
            return FatalError(self.said(own[1]))
        if status == 127:
            return FatalError(f"{self.name} has no python3 on its PATH. Install it, or set server.launch.python.")
        if status not in (255, None) and status > 0:  # 255 is a failure of ssh itself
            return FatalError(f"tracemill's agent does not start on {self.name}: {' '.join(lines[-3:])}")
        cause = next((line for line in lines if line.startswith(("ssh: ", "channel "))), lines[-1]).strip()
        return HostAway(f"Cannot reach {self.name} ({cause}). See that it is up, and that `{by_hand}` works.")

    def route(self, targets: Sequence[tuple[str, int]]) -> Route:
        with self._opening_tunnel:  # sshd drops some logins when over ten are under way
            return _Tunnel(self, targets)

    def most_requests(self, servers: int) -> int:
        return _MOST_REQUESTS // servers if self.master() else _MOST_REQUESTS

    def close(self) -> None:
        super().close()
        self._files.close()


class _Tunnel(Route):
    """Local ports that lead to the host's. It ends with this process, whose pipe it is reading."""

    def __init__(self, host: SshHost, targets: Sequence[tuple[str, int]]) -> None:
        self.targets = list(targets)
        self._host = host
        self._master = host.master()
        with ExitStack() as stack:
            ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in targets]
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        forwards = [f"127.0.0.1:{port}:{authority(*target)}" for port, target in zip(ports, targets, strict=True)]
        with tempfile.TemporaryFile() as errors:
            self._process = host.spawn_tunnel(forwards, self._master, errors)
            try:
                self._prove(host, errors)
            except BaseException:
                self.close()
                raise

    def _prove(self, host: SshHost, errors: IO[bytes]) -> None:
        assert self._process.stdout
        output = self._process.stdout.fileno()
        said = b""
        with selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            while _TUNNEL_OPEN.encode() not in said:
                more = os.read(output, 4096) if selector.select(_TUNNEL_SECONDS) else b""
                if not more:
                    raise host.explain(None, written(errors))
                said += more
        if any(f"port: {urlsplit(url).port}" in written(errors) for url in self.urls):
            raise HostAway(f"Another program took the local port of the tunnel to {host.name}.")
        with suppress(OSError), socket.create_connection(("127.0.0.1", urlsplit(self.urls[0]).port), 10) as probe:
            probe.sendall(b"GET /v1/models HTTP/1.0\r\n\r\n")
            probe.recv(1)
        if "administratively prohibited" in written(errors):
            raise host.explain(None, written(errors))

    @property
    def works(self) -> bool:
        if self._master and self._host.master() != self._master:
            return False
        return self._process.returncode is None

    def close(self) -> None:
        if self._master:  # the command has to cancel its forwards
            with suppress(OSError, ValueError, subprocess.TimeoutExpired):
                self._process.communicate(b"\n", _CANCEL_SECONDS)
        end_command(self._process)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            pipe.close()


@cache
def _agent() -> bytes:
    """Two lines: the program that unpacks the agent, and the agent. The same release always gives the same bytes."""
    files = [path for path in (_PACKAGE / "launch/agent").rglob("*") if path.suffix in (".py", ".txt")]
    contents = {str(path.relative_to(_PACKAGE)): path.read_bytes() for path in files}
    contents |= {name: (_PACKAGE / name).read_bytes() for name in _AGENT_NEEDS}
    contents |= dict.fromkeys(("__init__.py", "model/__init__.py", "launch/__init__.py"), b"")
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, data in sorted(contents.items()):
            zipped.writestr(zipfile.ZipInfo(f"tracemill/{name}"), data, zipfile.ZIP_DEFLATED)
    parts = (contents["launch/agent/scripts/bootstrap.py"], archive.getvalue())
    return b"".join(base64.b64encode(part) + b"\n" for part in parts)
