"""Run a command whose standard input and output are one connection to a loopback port, so that it needs no SSH session.

It reads a token and the command from standard input, prints the port and leaves the session. The connection has to
begin with the token. Like bootstrap.py, it has to be readable to a Python that is too old for the agent.
"""

import hmac
import json
import os
import socket
import subprocess
import sys
import tempfile
import time

_WAIT_SECONDS = 90


def accept(listener: socket.socket, token: bytes) -> socket.socket:
    """Any account on this host can connect."""
    deadline = time.monotonic() + _WAIT_SECONDS
    listener.settimeout(1)
    while time.monotonic() < deadline:
        try:
            connection, _ = listener.accept()
            connection.settimeout(10)
            with connection, connection.makefile("rb", buffering=0) as stream:
                if hmac.compare_digest(stream.readline(len(token)), token):
                    return connection.dup()
        except OSError:
            continue
    sys.exit(1)


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline().decode())
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(8)
        print("", listener.getsockname()[1], flush=True)  # a login script may have printed before it
        if os.fork():
            return
        os.setsid()
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        connection = accept(listener, order["token"].encode() + b"\n")
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection, tempfile.TemporaryFile() as errors:
        try:
            status = subprocess.call(
                order["command"], stdin=connection.fileno(), stdout=connection.fileno(), stderr=errors
            )
        except OSError as error:
            status = 127
            errors.write(str(error).encode())
        errors.seek(0)
        ended = {"ended": [status, errors.read()[-4096:].decode(errors="replace")]}
        connection.sendall(b"\n<tracemill>" + json.dumps(ended).encode() + b"\n")
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(10)
        while connection.recv(1 << 16):  # closing with unread input would reset the connection, and lose the last line
            pass


if __name__ == "__main__":
    main()
