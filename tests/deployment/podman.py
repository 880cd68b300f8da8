"""A podman of the test's own, which Compose takes for Docker, and stand-ins for the images that it would pull."""

import ctypes
import json
import os
import re
import resource
import shutil
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.project import wait_for

CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# Podman is the first process of its namespaces, so its end takes every container, mount and network with it.
START = """
for folder in /run/netns /run/containers /var/lib/cni /dev/shm; do mkdir -p $folder; mount -t tmpfs none $folder; done
mount --bind resolv.conf /etc/resolv.conf
exec catatonit -- podman system service --time 0 "$0"
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result.stdout


def write_settings(folder):
    """Containers download as this host does, with its wheel folders and its settings for the Hugging Face Hub."""
    wheels = [path for path in os.environ.get("PIP_FIND_LINKS", "").split() if Path(path).is_dir()]
    variables = [f"{name}={value}" for name, value in os.environ.items() if re.match("HF_HUB_(?!CACHE)|PIP_FIND", name)]
    processes = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    (folder / "containers.conf").write_text(f"""
        [containers]
        default_ulimits = ["nofile={files}:{files}", "nproc={processes}:{processes}"]  # podman's may exceed the host's
        env = {json.dumps(variables)}
        volumes = {json.dumps([f"{path}:{path}:ro" for path in wheels])}
        log_driver = "k8s-file"
        pids_limit = 0  # as in Docker
        [network]
        network_backend = "cni"
        network_config_dir = "{folder}/networks"
        [engine]
        runtime = "runc"
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        tmp_dir = "{folder}/tmp"
        compat_api_enforce_docker_hub = false
    """)
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/storage"\nrunroot = "{folder}/run"\n'
    )
    (folder / "registries.conf").touch()  # with none, nothing can be pulled
    (folder / "resolv.conf").write_text("nameserver 10.0.2.3\n")  # slirp4netns passes queries to the host's resolver
    return {
        "CONTAINERS_CONF": str(folder / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
    }


class Podman:
    def __init__(self, folder):
        self.folder = folder
        self.url = f"unix://{folder}/socket"

    def __call__(self, *arguments):
        return run("podman", "--url", self.url, *arguments)

    def make_debian(self):
        root = self.folder / "bookworm"
        run("debootstrap", "--variant=minbase", "--include=ca-certificates,netbase,tzdata", "bookworm", root)
        self.import_debian(root)
        shutil.rmtree(root)

    def import_debian(self, root):
        # The host's authorities, in case its downloads pass through a cache.
        shutil.copy(ssl.get_default_verify_paths().cafile, root / CERTIFICATES.lstrip("/"))
        variables = [f"{name}={CERTIFICATES}" for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")]
        variables.append("PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        archive = self.folder / "bookworm.tar"
        run("tar", "-C", root, "--exclude=*.deb", "-cf", archive, ".")
        self("import", *(f"--change=ENV {variable}" for variable in variables), archive, "bookworm")
        archive.unlink()

    def make_stand_in(self, image):
        """The image `owner/redis:7.2-bookworm` is the stage `redis`, with that version of the program."""
        context = self.folder / "stand_ins"
        shutil.copytree(Path(__file__).with_name("stand_ins"), context, dirs_exist_ok=True)
        shutil.copy(shutil.which("micromamba"), context)
        stage, version = re.search(r"(\w+):v?([\d.]+)", image).groups()
        self("build", "--format=docker", f"--target={stage}", f"--build-arg=VERSION={version}", "-t", image, context)

    def check_health(self, stop):
        """Podman leaves the timing of health checks to systemd, which need not be here."""
        while not stop.wait(5):
            for container in self("ps", "-q", "--filter=health=starting").split():
                subprocess.run(["podman", "--url", self.url, "healthcheck", "run", container], capture_output=True)


def enter_network(namespace):
    """Moves this thread, and the threads and processes that it starts from now on."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")


@contextmanager
def private_podman(folder):
    """Meanwhile the caller is in podman's network namespace, where the containers' ports are published."""
    podman = Podman(folder)
    with ExitStack() as exits:
        exits.callback(shutil.rmtree, folder / "storage", ignore_errors=True)  # pytest would keep its gigabytes
        log = exits.enter_context((folder / "log").open("wb"))

        def start(*command, **options):
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **options)
            exits.callback(process.wait)
            exits.callback(process.kill)
            return process

        unshare = ["unshare", "--net", "--mount-proc", "--pid", "--kill-child"]
        service = start(*unshare, "sh", "-ec", START, podman.url, env=os.environ | write_settings(folder))
        wait_for(lambda: (folder / "socket").exists() or service.poll() is not None, 120)
        assert service.poll() is None, (folder / "log").read_text()
        start("slirp4netns", "--configure", "--mtu=65520", "--disable-host-loopback", str(service.pid), "tap0")
        wait_for(lambda: "tap0" in Path(f"/proc/{service.pid}/net/route").read_text())
        exits.callback(podman, "rm", "--all", "--force", "--time=0")  # or their control groups would stay

        exits.callback(enter_network, exits.enter_context(Path("/proc/thread-self/ns/net").open()))
        enter_network(exits.enter_context(Path(f"/proc/{service.pid}/ns/net").open()))
        stop = threading.Event()
        checker = threading.Thread(target=podman.check_health, args=[stop])
        checker.start()
        exits.callback(checker.join)
        exits.callback(stop.set)
        yield podman
