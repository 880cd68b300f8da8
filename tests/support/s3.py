"""A real S3 server on loopback, and a relay in front of it that tests can cut."""

import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
from filelock import FileLock

from tests.support.project import ROOT, wait_for
from tracemill.launch.agent.network import port_is_free
from tracemill.launch.agent.processes import Process

KEY, SECRET = "test-key", "s3-secret-7f3a9c"


def conda_program(package, program):
    """A program from PATH, or else from conda-forge if an installer is at hand."""
    prefix = ROOT / ".tools" / package
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    with FileLock(ROOT / ".tools/conda.lock"):
        if installer and not shutil.which(program) and not (prefix / "bin" / program).exists():
            channel = ["--override-channels", "-c", "conda-forge"]
            subprocess.run([installer, "create", "-y", "-q", "-p", prefix, *channel, package], capture_output=True)
    return shutil.which(program) or shutil.which(program, path=prefix / "bin")


@contextmanager
def s3_server(folder):
    """Yields the port, and whether the server checks secrets."""
    # SeaweedFS also opens each port + 10000.
    candidates = random.sample(range(12000, 20000), 200)
    ports = [p for p in candidates if port_is_free("127.0.0.1", p) and port_is_free("127.0.0.1", p + 10000)][:4]
    if weed := conda_program("seaweedfs", "weed"):
        named = zip(("s3", "master", "volume", "filer"), ports, strict=True)
        command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3", "-s3.port.iceberg=0", "-volume.max=0", "-master.volumeSizeLimitMB=64"]
        command += [f"-{name}.port={port}" for name, port in named]
        # Without this, its parts connect to the master twice, and a race between the two can leave it spinning.
        command.append(f"-master.port.grpc={ports[1] + 10000}")
    else:
        assert not os.environ.get("CI"), "CI must use SeaweedFS: put weed, micromamba or conda on PATH"
        warnings.warn("SeaweedFS (weed) can't be had here, so the S3 tests use moto's server.", stacklevel=1)
        command = [str(Path(sys.executable).with_name("moto_server")), "-H", "127.0.0.1", "-p", str(ports[0])]
    env = os.environ | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log, start_new_session=True)
    process = Process.of(server.pid)
    config = botocore.config.Config(retries={"max_attempts": 0})
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{ports[0]}", config=config, **keys)

    def writable():
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            client.create_bucket(Bucket="datasets")
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return client.put_object(Bucket="datasets", Key="ready", Body=b"x" * 4096)
        return time.sleep(0.3)

    try:
        wait_for(writable, 90)
        yield ports[0], bool(weed)
    finally:
        process.stop_session(grace=0)
        server.wait()


class Relay:
    """`cut(data, upwards)` may return how much of the data gets through before its connection is closed."""

    def __init__(self, target):
        self.cut, self._cut_off = lambda data, upwards: None, set()
        self.answers_when_cut = False  # the answer to a request that was cut still gets through
        self.away, self.hangs, self._target, self._sent = False, False, target, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def sent(self):
        """Bytes, from the clients to the server."""
        return sum(self._sent)

    def close(self):
        self.hangs = False
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                for pair in ((near, far, self._sent), (far, near, [])):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink, sizes):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.away and sink not in self._cut_off:
                while self.hangs:
                    time.sleep(0.05)
                if (length := self.cut(data, sizes is self._sent)) is not None:
                    self._cut(source, sink, data[:length])
                    return
                sink.sendall(data)
                sizes.append(len(data))
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()

    def _cut(self, source, sink, last):
        """The receiver sees an orderly end, and has the time to act on what it got."""
        sink.sendall(last)
        sink.shutdown(socket.SHUT_WR)
        if self.answers_when_cut:
            while source.recv(1 << 16):
                pass
        self._cut_off.add(source)
        time.sleep(0.03)
        source.shutdown(socket.SHUT_RDWR)
