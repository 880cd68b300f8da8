"""SGLang's image on this host: which engine runs it, how it gets here, and its digest."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tracemill import home, scratch
from tracemill.errors import FatalError, Stopped, TracemillError
from tracemill.launch.agent import processes
from tracemill.launch.agent.folder import locked, tail

log = logging.getLogger(__name__)

# In order of preference. The first two keep a container inside its Slurm job's limits.
ENGINES = ("apptainer", "pyxis", "docker", "podman")
SUFFIXES = {"apptainer": ".sif", "pyxis": ".sqsh"}  # of the engines whose images are files
_REPORT_SECONDS = 15


@dataclass(frozen=True)
class Image:
    """What a recipe says of its image."""

    reference: str  # a name in a registry, or the path of a file
    engine: str | None = None
    engine_args: list[str] = field(default_factory=list)
    mounts: list[str] = field(default_factory=list)
    gpus: bool = True


@dataclass(frozen=True)
class Pulled:
    """An image that is on this host."""

    engine: str
    target: str  # what the engine is told to run: the image's id, or its file
    digest: str


def ask(*command: str) -> subprocess.CompletedProcess[str]:
    """A short question to an engine. One that can't be put, or gets no answer, has failed."""
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    except (subprocess.TimeoutExpired, OSError) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def docker_security() -> subprocess.CompletedProcess[str]:
    """It fails unless this account can use a daemon, and where `docker` is only another name for Podman."""
    return ask("docker", "info", "--format", "{{json .SecurityOptions}}")


def has_engine(image: Image) -> bool:
    return not all(map(_obstacle, _candidates(image)))


def pull(image: Image, stop: threading.Event) -> Pulled:
    """Pull the image unless it is here. Hosts that share their home pull a file only once."""
    engine, pulled = _look_for(image)
    while pulled is None:
        if stop.is_set():
            raise Stopped
        if _is_file(image):
            raise FatalError(f"The image {image.reference} is not a file on this host. Check server.launch.image.")
        if engine not in SUFFIXES:  # the engine has its own store, and its own lock
            return _pull(image, engine, stop)
        with suppress(BlockingIOError), locked(_file(image, engine).with_suffix(".lock"), wait=False):
            return _pulled(image, engine) or _pull(image, engine, stop)
        stop.wait(1)  # another process is pulling
    return pulled


def find(image: Image) -> Pulled:
    _, pulled = _look_for(image)
    if pulled is None:
        raise TracemillError(f"The image {image.reference} is no longer on this host. Run again to pull it.")
    return pulled


def _look_for(image: Image) -> tuple[str, Pulled | None]:
    """The first engine that has the image, or else the first that works."""
    working = []
    obstacles = []
    for engine in _candidates(image):
        if obstacle := _obstacle(engine):
            obstacles.append(f"{engine} {obstacle}")
        elif pulled := _pulled(image, engine):
            return engine, pulled
        else:
            working.append(engine)
    if not working:
        raise FatalError(
            f"Nothing on this host can run the image {image.reference}: {'; '.join(obstacles)}. Put an engine on the "
            "PATH of this account, or take out server.launch.image and install SGLang."
        )
    return working[0], None


def _candidates(image: Image) -> list[str]:
    if image.engine:
        return [image.engine]
    if _is_file(image):
        return [engine for engine, suffix in SUFFIXES.items() if image.reference.endswith(suffix)]
    return list(ENGINES)


def _obstacle(engine: str) -> str | None:
    """What keeps this engine from running containers here. It completes a sentence that begins with its name."""
    if engine == "pyxis":
        if "SLURMD_NODENAME" not in os.environ:
            return "runs only inside a Slurm job"
        return None if "--container-image" in ask("srun", "--help").stdout else "is not among srun's plugins"
    if not shutil.which(engine):
        return "is not on the PATH"
    if engine == "docker":
        answer = docker_security()
        if answer.returncode or not answer.stdout.startswith("["):
            return f"does not answer ({_last_line(answer.stderr)})"
    return None


def _is_file(image: Image) -> bool:
    return image.reference.startswith("/")


def _file(image: Image, engine: str) -> Path:
    if _is_file(image):
        return Path(image.reference)
    readable = re.sub(r"[^\w.-]", "_", image.reference)[-100:]
    return home.folder("images") / f"{readable}-{short_hash(image.reference)}{SUFFIXES[engine]}"


def _pulled(image: Image, engine: str) -> Pulled | None:
    if engine in SUFFIXES:
        file = _file(image, engine)
        return Pulled(engine, str(file), _file_digest(file)) if file.is_file() else None
    answer = ask(engine, "image", "inspect", image.reference)
    if answer.returncode:
        return None
    found = json.loads(answer.stdout)[0]
    own_id = found["Id"].removeprefix("sha256:")
    # An image that was built here has no registry's digest.
    digests = [name.partition("@")[2] for name in found.get("RepoDigests") or []] or [f"sha256:{own_id}"]
    pinned = image.reference.partition("@")[2]
    return Pulled(engine, own_id, pinned or digests[0])


def _file_digest(file: Path) -> str:
    """Reading 20 GB takes a while, so the result is remembered for as long as the file stays the same."""
    stat = file.stat()
    remembered = home.folder("images", "digests") / short_hash(f"{file} {stat.st_size} {stat.st_ctime_ns}")
    with suppress(FileNotFoundError):
        if digest := remembered.read_text():
            return digest
    log.info("Working out the digest of %s (%.1f GB)", file, stat.st_size / 1e9)
    content = hashlib.sha256()
    with file.open("rb") as data:
        while block := data.read(1 << 20):
            content.update(block)
    digest = f"sha256:{content.hexdigest()}"
    home.replace_file(remembered, digest.encode())
    return digest


def _pull(image: Image, engine: str, stop: threading.Event) -> Pulled:
    log.info("Pulling %s with %s", image.reference, engine)
    began = reported = time.monotonic()
    # An engine that is killed leaves the layers in its TMPDIR. They are too large for a /tmp that is in memory.
    temporary = Path(os.environ.get("TMPDIR") or "/var/tmp")
    with scratch.folder(home.folder("images")) as folder, scratch.folder(temporary) as layers:
        output = folder / "output"
        file = folder / f"image{SUFFIXES.get(engine, '')}"

        def report() -> None:
            nonlocal reported
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                log.info("Pulling %s for %.0f s: %s", image.reference, reported - began, _last_line(tail(output, 5)))

        command = ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(output), *_pull_command(image.reference, engine, file)]
        if processes.run(command, stop, env={**os.environ, "TMPDIR": str(layers)}, meanwhile=report).returncode:
            raise TracemillError(
                f"{engine} cannot pull {image.reference}: {_last_line(tail(output, 5))}\nCheck server.launch.image, "
                "and the engine's login to the registry. If this host can't reach the registry, copy the image there."
            )
        if engine in SUFFIXES:
            file.rename(_file(image, engine))
    return find(image)


def _pull_command(reference: str, engine: str, file: Path) -> list[str]:
    registry, _, name = reference.partition("/")
    if not (name and re.search(r"[.:]|^localhost$", registry)):  # Docker's rule. Podman would ask which is meant.
        registry, name = "docker.io", reference
    if engine == "apptainer":
        return ["apptainer", "pull", str(file), f"docker://{registry}/{name}"]
    if engine == "pyxis":  # left to itself, Pyxis would import the image again for each command
        source = name if registry == "docker.io" else f"{registry}#{name}"
        return ["enroot", "import", "--output", str(file), f"docker://{source}"]
    return [engine, "pull", f"{registry}/{name}"]


def _last_line(text: str) -> str:
    plain = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text).strip()
    return plain.splitlines()[-1][:400] if plain else "no message"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
