"""A connection that the user's ssh shares (ControlMaster). Where a login takes a second factor, it is the only way in.

sshd allows a connection ten sessions, but any number of forwards. So commands and tunnels both travel as forwards.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tracemill import home
from tracemill.digest import digest

_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class Master:
    host: str
    socket: str
    pid: int  # tells it from a later master on the same socket, which has none of its forwards

    def relayed(self, relay: str, otherwise: Sequence[str]) -> list[str]:
        """A command that starts the relay there, with $TRACEMILL_RELAY as its input, and connects to the relay's port.

        Starting takes a session for a moment, so tasks take turns. sshd may free one task's session only after the
        next has asked, so a refusal is tried again. If no session is free even then, `otherwise` is run here instead,
        without the first line of input, which is the relay's token.
        """
        lock = home.folder("places") / f"{digest(self.socket)}.lock"
        ssh = shlex.join(_ssh(self.socket))
        host = shlex.quote(self.host)
        script = f"""
            for pause in 0 1 2; do
                sleep $pause
                port=$(printf '%s\\n' "$TRACEMILL_RELAY" | flock -o "$0" {ssh} -- {host} {shlex.quote(relay)})
                status=$?
                [ $status = 255 ] || break
            done
            case $status in
                0) exec {ssh} -W "127.0.0.1:${{port##* }}" -- {host};;
                255) read -r token; exec {shlex.join(otherwise)};;
                *) exit $status;;
            esac
        """
        return ["sh", "-c", script, str(lock)]

    def tunnel(self, forwards: Sequence[str], greeting: str) -> list[str]:
        """A command that keeps these forwards until its input has a line or ends. They would outlive it otherwise."""
        order = shlex.join([*_ssh(self.socket), *(f"-L{forward}" for forward in forwards)])
        host = shlex.quote(self.host)
        script = f"""
            trap '' PIPE
            {order} -O forward -- {host} && echo {greeting} && read -r line
            {order} -O cancel -- {host}
        """
        return ["sh", "-c", script]


def running_master(ssh: Sequence[str], host: str) -> Master | None:
    """The master that this ssh command would use for the host."""
    socket = re.search(r"^controlpath (.+)", _output([*ssh, "-G", "--", host]), re.M)
    if socket is None:
        return None
    pid = re.search(r"Master running \(pid=(\d+)\)", _output([*_ssh(socket[1]), "-O", "check", "--", host]))
    return Master(host, socket[1], int(pid[1])) if pid else None


def _ssh(socket: str) -> list[str]:
    """An ssh that never logs in. It reads no config, since `-O cancel` would end the forwards in that too."""
    return ["ssh", "-F", os.devnull, "-S", socket.replace("%", "%%"), "-T", "-oProxyCommand=false"]


def _output(command: Sequence[str]) -> str:
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS)
        return os.fsdecode(done.stdout + done.stderr)
    return ""
