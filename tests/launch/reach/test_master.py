"""Through a connection that the user's ssh shares, to a real sshd that allows it ten sessions."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.project import TRACEMILL, questions, wait_for
from tests.support.scripted import free_port
from tracemill.errors import FatalError
from tracemill.launch.agent import control
from tracemill.launch.reach.ssh import SshHost, login_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]

SSHD_ITSELF = [("127.0.0.1", 22)]


class User:
    """Has logged in by hand. Like a second factor, the key that they used is not in their config."""

    def __init__(self, hosts, name, folder):
        self.hosts, self.name, self.config, self.own_port = hosts, name, folder / "config", free_port()
        way = f"ssh -F {hosts.config} -W %h:%p login" if name != "login" else hosts.folder / "login/sshd"
        self.config.write_text(
            f"HostName {'10.9.0.1' if name == 'gpu1' else name}\nProxyCommand {way}\nIdentityAgent none\n"
            f"IdentityFile {hosts.folder}/other_key\nUserKnownHostsFile {hosts.folder}/known_hosts\n"
            f"ControlMaster auto\nControlPath {hosts.folder}/%C\nLocalForward 127.0.0.1:{self.own_port} 127.0.0.1:22\n"
        )
        self._ssh = ["ssh", "-F", self.config]

    def log_in(self):
        self.master = subprocess.Popen([*self._ssh, "-N", "-i", self.hosts.folder / "user_key", self.name])
        wait_for(self.host().master)

    def log_out(self):
        self.master.terminate()
        self.master.wait()

    def host(self):
        return SshHost(login_of(self.name), str(self.config), None)

    def forwards(self):
        """The local ports on which the master listens."""
        lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
        return {int(line.split()[3].rpartition(":")[2]) for line in lines if f"pid={self.master.pid}," in line}

    @contextmanager
    def shells(self, count):
        with ExitStack() as stack:
            for _ in range(count):
                command = [*self._ssh, self.name, "echo; exec cat"]
                shell = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
                shell.stdout.readline()
            yield


@pytest.fixture
def logged_in(hosts, tmp_path):
    with ExitStack() as stack:

        def log_in(name="gpu1"):
            user = User(hosts, name, tmp_path)
            user.log_in()
            stack.callback(user.log_out)
            return user

        yield log_in


def answers(url):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), 30) as connection:
        return connection.recv(4) == b"SSH-"


def test_twelve_agents_and_twelve_tunnels_need_one_free_session_and_leave_nothing(logged_in, hosts):
    hosts.give_sglang()
    user = logged_in()
    with user.shells(9), ExitStack() as stack, ThreadPoolExecutor(12) as pool:
        tasks = [stack.enter_context(closing(user.host())) for _ in range(12)]
        assert len(set(pool.map(lambda host: host.call(control.default_key), tasks))) == 1
        routes = [stack.enter_context(closing(host.route(SSHD_ITSELF))) for host in tasks]
        assert all(route.works and answers(route.urls[0]) for route in routes)
        assert len(user.forwards()) == 13
    assert user.forwards() == {user.own_port}
    hosts.assert_nothing_is_left()


def test_without_a_free_session_a_new_login_is_tried_and_its_refusal_is_explained(logged_in, hosts):
    user = logged_in()
    with user.shells(10):
        with closing(user.host()) as host, pytest.raises(FatalError, match=r"no session free \(sshd's MaxSessions\)"):
            host.call(control.default_key)
        user.config.write_text(user.config.read_text().replace("other_key", "user_key"))
        with closing(user.host()) as host:
            assert host.call(control.default_key)


def test_a_tunnel_ends_with_its_master_and_the_next_master_is_used(logged_in):
    user = logged_in()
    with closing(user.host()) as host, closing(host.route(SSHD_ITSELF)) as route:
        user.log_out()
        assert not route.works
        user.log_in()
        assert not route.works
        with closing(host.route(SSHD_ITSELF)) as another:
            assert answers(another.urls[0])


def test_replicas_divide_the_requests_that_one_connection_can_carry(logged_in):
    user = logged_in()
    assert user.host().most_requests(8) == 112
    user.log_out()
    assert user.host().most_requests(8) == 900


def test_a_killed_worker_leaves_no_forward(logged_in, remote, hosts):
    user = logged_in()
    project = remote(script={"delay": 600}, ssh_config=str(user.config)).set(server={"idle_timeout": 3})
    with subprocess.Popen([TRACEMILL, "run", project.path]) as client:
        wait_for(lambda: len(user.forwards()) > 1, 120)
        client.kill()
    wait_for(lambda: user.forwards() == {user.own_port})
    hosts.assert_nothing_is_left(seconds=60)


def test_a_run_on_two_slurm_nodes(logged_in, remote, hosts, slurm):
    user = logged_in("login")
    project = remote(["login"], ssh_config=str(user.config), slurm={}, nodes=2, args={"tp_size": 2})
    with user.shells(9):
        project.prompts(questions(6)).set(generate={"chunk_size": 2}).run()
    project.assert_matches(project.ledger(), 6)
    assert user.forwards() == {user.own_port} and not slurm.jobs()


def test_an_sshd_that_forwards_no_ports(logged_in, hosts):
    hosts.start_sshd("gpu1", "-oAllowTcpForwarding=no")
    with closing(logged_in().host()) as host, pytest.raises(FatalError, match="Set AllowTcpForwarding"):
        host.call(control.default_key)


def test_an_agent_that_cannot_start_says_why(logged_in, hosts):
    (hosts.folder / "gpu1/.bashrc").write_text(f"export TRACEMILL_HOME={hosts.config}/home\n")
    with closing(logged_in().host()) as host, pytest.raises(FatalError, match=r"gpu1: cannot write to .*/home"):
        host.call(control.default_key)


def test_the_relay_runs_its_command_only_for_the_token():
    order = json.dumps({"token": "right", "command": ["echo", "ran"]})
    relay = Path(control.__file__).with_name("scripts") / "relay.py"
    port = int(subprocess.check_output([sys.executable, relay], input=order, text=True))

    def answer_to(token):
        with socket.create_connection(("127.0.0.1", port), 30) as connection, connection.makefile() as stream:
            connection.sendall(token)
            return stream.readline()

    assert [answer_to(token) for token in (b"wrong\n", b"\n", b"right\n")] == ["", "", "ran\n"]
    with pytest.raises(ConnectionRefusedError):
        answer_to(b"right\n")
