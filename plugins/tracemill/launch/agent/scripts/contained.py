"""A container's first process. It runs the Python command on the first line of stdin, for as long as stdin is open.

It ends only after all that the command has started. Its one argument is a name by which the host can find it.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def attend(child: "subprocess.Popen[bytes]", given: str) -> None:
    assert child.stdin
    with suppress(BrokenPipeError), child.stdin as pipe:
        pipe.write(given.encode())
    while os.read(0, 1):
        pass
    os.kill(child.pid, signal.SIGKILL)


def end_descendants() -> None:
    """Each becomes a child of this process once its parent has ended."""
    with suppress(ChildProcessError):
        while True:
            for stat in Path("/proc").glob("[0-9]*/stat"):
                with suppress(OSError, IndexError):
                    if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(stat.parent.name), signal.SIGKILL)
            os.wait()


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        sys.exit("The process that started this container has ended.")
    order = json.loads(line)
    env = {**os.environ, **order["env"]}
    programs = str(Path(sys.executable).parent)  # SGLang runs its environment's `ninja` by name
    if programs not in env.setdefault("PATH", os.defpath).split(os.pathsep):
        env["PATH"] = programs + os.pathsep + env["PATH"]
    os.umask(order["umask"])
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen([sys.executable, *order["arguments"]], stdin=subprocess.PIPE, env=env, cwd=env["HOME"])
    signal.signal(signal.SIGTERM, lambda *_: os.kill(child.pid, signal.SIGTERM))
    threading.Thread(target=attend, args=[child, order["input"]], daemon=True).start()
    pid, status = os.wait()
    while pid != child.pid:
        pid, status = os.wait()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    end_descendants()
    os._exit(128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))


if __name__ == "__main__":
    main()
