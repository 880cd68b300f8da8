"""Hosts in network namespaces, each with OpenSSH's sshd: `gpu1` and `gpu2`, behind the jump host `login`.

Nothing listens outside those namespaces. The way to `login` is a ProxyCommand that starts its sshd.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.project import wait_for

ADDRESSES = {"login": "10.9.0.254", "gpu1": "10.9.0.1", "gpu2": "10.9.0.2"}
SSHD = "/usr/sbin/sshd"
PASSPHRASE = "hush phrase"
# A Python that has neither tracemill nor its dependencies.
BARE_PYTHON = os.environ.get("TRACEMILL_TEST_AGENT_PYTHON") or sys._base_executable


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


class Hosts:
    def __init__(self, folder, runtimes):
        if os.geteuid() or not (Path(SSHD).exists() and shutil.which("ip")):
            pytest.skip("needs root, sshd and iproute2")
        self.folder, self._runtimes = folder, runtimes
        self.config, self.shared = folder / "ssh_config", folder / "shared"  # which is empty, except on the hosts
        self._prefix, self._exits, self._daemons = f"tm-{uuid.uuid4().hex[:8]}", ExitStack(), {}

    def __enter__(self):
        with self._exits:
            self._connect()
            self._write_configs()
            for name in ("gpu1", "gpu2"):
                self.start_sshd(name)
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def inside(self, name):
        """The words before a command that is to run on that host."""
        # By /dev/shm, SGLang's ranks tell whether they are on one host.
        mount = f'mount --bind {self.folder}/only-there {self.shared} && mount -t tmpfs shm /dev/shm && exec "$@"'
        return ["ip", "netns", "exec", f"{self._prefix}-{name}", "sh", "-c", mount, "sh"]

    def daemon(self, name, key, command):
        with (self.folder / f"{name}-{key}.log").open("a") as log:
            command, env = [*self.inside(name), *map(str, command)], {"PATH": os.environ["PATH"]}
            self._daemons[name, key] = subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def start_sshd(self, name, *options):
        self.stop_sshd(name)
        self.daemon(name, "sshd", [SSHD, "-D", "-e", "-f", self.folder / name / "sshd_config", *options])
        wait_for(lambda: 22 in self.ports(name, with_daemons=True))

    def stop_sshd(self, name):
        if daemon := self._daemons.pop((name, "sshd"), None):
            daemon.kill()
            daemon.wait()

    def set_link(self, name, state):
        """`down` loses every packet, and tells neither end."""
        self._ip("login", "link", "set", name, state)

    def processes(self, name):
        """All but the daemons."""
        found, daemons = [], [daemon.pid for daemon in self._daemons.values()]
        for pid in map(int, run("ip", "netns", "pids", f"{self._prefix}-{name}").split()):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if pid not in daemons and not process.name().startswith(("sshd", "slurmscriptd", "slurmctld")):
                    found.append((pid, " ".join(process.cmdline())))
        return found

    def kill(self, name, *words):
        """The processes on that host that have all these in their command."""
        pids = [pid for pid, command in self.processes(name) if all(word in command for word in words)]
        assert pids
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    def ports(self, name, with_daemons=False):
        lines = run("ip", "netns", "exec", f"{self._prefix}-{name}", "ss", "-Hltn").splitlines()
        return {port for line in lines if (port := int(line.split()[3].rpartition(":")[2])) > 7000 or with_daemons}

    def assert_nothing_is_left(self, seconds=15):
        with suppress(AssertionError):
            wait_for(lambda: not any(map(self.processes, ADDRESSES)), seconds)  # an agent ends just after its link
        assert {name: (self.processes(name), self.ports(name)) for name in ADDRESSES} == dict.fromkeys(
            ADDRESSES, ([], set())
        )

    def reset(self):
        """Between two tests."""
        for name in ADDRESSES:
            for pid, _ in self.processes(name):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for kept in ("hosts", "jobs"):
                shutil.rmtree(self.folder / "home" / kept, ignore_errors=True)
            for file in ("bin/nvidia-smi", "bin/podman", "bin/apptainer", "bin/srun", ".bashrc"):
                (self.folder / name / file).unlink(missing_ok=True)
        for name in ("gpu1", "gpu2"):
            self.set_link(name, "up")
            self.start_sshd(name)

    def give_sglang(self):
        """The scripted one, named by a `.bashrc` that also prints a greeting."""
        for name in ADDRESSES:
            (self.folder / name / ".bashrc").write_text(
                f"echo Welcome; printf 'no line end'; export TRACEMILL_SGLANG_PYTHON={sys.executable}\n"
            )

    def connection(self, name, folder):
        """An Airflow connection's fields, and an ssh config that knows the way to the host but neither key."""
        key = Path(shutil.copy(self.folder / "user_key", folder / "key"))
        run("ssh-keygen", "-q", "-p", "-N", PASSPHRASE, "-f", key)
        extra = {"private_key": key.read_text(), "private_key_passphrase": PASSPHRASE}
        extra |= {"host_key": (self.folder / "host_key.pub").read_text()}
        key.unlink()
        (config := folder / "config").write_text(
            f"ProxyCommand ssh -F {self.config} -W %h:%p login\nIdentityAgent none\n"
        )
        return {"conn_type": "ssh", "host": ADDRESSES[name], "login": "root", "port": 22, "extra": extra}, str(config)

    def give_program(self, program):
        for name in ADDRESSES:
            (self.folder / name / "bin" / program.name).symlink_to(program)

    def give_gpus(self, name, count):
        program = self.folder / name / "bin/nvidia-smi"
        lines = "; ".join(f"echo {n}, GPU-{name}-{n}, 4, 81559" for n in range(count))
        program.write_text(f'#!/bin/sh\ncase "$1" in --query-gpu*) {lines};; esac\n')
        program.chmod(0o755)

    def _ip(self, name, *words):
        run("ip", "-n", f"{self._prefix}-{name}", *words)

    def _connect(self):
        for name in ADDRESSES:
            run("ip", "netns", "add", f"{self._prefix}-{name}")
            self._exits.callback(self._remove, name)
            self._ip(name, "link", "set", "lo", "up")
        self._ip("login", "link", "add", "eth0", "type", "bridge")
        for name in ("gpu1", "gpu2"):
            self._ip("login", "link", "add", name, "type", "veth", "peer", "eth0", "netns", f"{self._prefix}-{name}")
            self._ip("login", "link", "set", name, "master", "eth0", "up")
        for name, address in ADDRESSES.items():
            self._ip(name, "address", "add", f"{address}/24", "dev", "eth0")
            self._ip(name, "link", "set", "eth0", "up")

    def _remove(self, name):
        for pid in run("ip", "netns", "pids", f"{self._prefix}-{name}").split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        for daemon in (daemon for (host, _), daemon in self._daemons.items() if host == name):
            daemon.wait()
        run("ip", "netns", "delete", f"{self._prefix}-{name}")

    def _write_configs(self):
        folder = self.folder
        for path in (self.shared, folder / "only-there", folder / "home", Path("/run/sshd")):
            path.mkdir(exist_ok=True)
        (folder / "home/runtimes").symlink_to(self._runtimes)  # all three share their home, as on a cluster
        for key in ("host_key", "user_key", "other_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        for name in ADDRESSES:
            (folder / name / "bin").mkdir(parents=True)
            (folder / name / "bin/python3").symlink_to(BARE_PYTHON)
            env = {"PATH": f"{folder / name}/bin:/usr/bin:/bin", "TRACEMILL_HOME": folder / "home", "HOST_NAME": name}
            env |= {"HOME": folder / name, "SLURM_CONF": folder / "slurm.conf", "HF_HUB_DISABLE_TELEMETRY": 1}
            (folder / name / "sshd_config").write_text(
                f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\nPidFile none\n"
                f"PasswordAuthentication no\nSetEnv {' '.join(f'{k}={v}' for k, v in env.items())}\n"
            )
        (proxy := folder / "login/sshd").write_text(
            f"#!/bin/sh\nexec {shlex.join(self.inside('login'))} {SSHD} -i -f {folder}/login/sshd_config\n"
        )
        proxy.chmod(0o755)
        self.config.write_text(
            f"Host login\n  ProxyCommand {proxy}\n"
            + "".join(f"Host {name}\n  HostName {ADDRESSES[name]}\n" for name in ("gpu1", "gpu2"))
            + "Host * !login\n  ProxyJump login\n"
            f"Host *\n  IdentityFile {folder}/user_key\n  IdentitiesOnly yes\n"
            f"  UserKnownHostsFile {folder}/known_hosts\n"
        )
