"""How many tokens each client keeps of the slot time that it uses, with loops and interruptions and without."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.clients import CLIENTS, kept_ids, peer_environment
from benchmarks.harness import Command, Figure, Server, simulated
from benchmarks.load import long_tailed, write_prompts

_PROMPTS, _SLOTS, _LOOP_EVERY = 1500, 128, 20
_SPEED = 16_000 / 60  # the longest reply takes a minute


def kept_tokens(model: Path) -> Iterator[Figure]:
    peer_environment()
    # The clients mostly wait at this pace, so they share the time, each with a server of its own.
    with ThreadPoolExecutor(2 * len(CLIENTS)) as pool:
        runs = {rough: {name: pool.submit(_rate, model, name, rough) for name in CLIENTS} for rough in (True, False)}
    for rough, title, least in ((True, "5% loops and two interruptions", 1.3), (False, "a clean load", 1.0)):
        rates = {name: run.result() for name, run in runs[rough].items()}
        ratio = rates["tracemill"] / max(rate for name, rate in rates.items() if name != "tracemill")
        result = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()) + f": {ratio:.2f} times"
        yield Figure(
            f"Kept tokens per slot-second, {title}", result, f"{least} times the best peer", round(ratio, 2) >= least
        )


def _rate(model: Path, name: str, rough: bool) -> float:
    folder, lengths = Path(tempfile.mkdtemp(dir=model.parent)), long_tailed(_PROMPTS)
    if rough:
        lengths[::_LOOP_EVERY] = 0
    prompts = write_prompts(folder / "prompts.jsonl", lengths)
    with simulated(model, _SLOTS, _SPEED) as server:
        _see_through(
            CLIENTS[name](prompts, model, server, True), int(name == "speculators"), server, int(lengths.sum()) * rough
        )
        seconds = server.timeline().slot_seconds
    kept = kept_ids(name, folder)
    if missing := set(np.flatnonzero(lengths).tolist()) - kept:
        raise RuntimeError(f"{name} has no row for {len(missing)} prompts.")
    shutil.rmtree(folder)
    return float(lengths[list(kept)].sum() / seconds)


def _see_through(command: Command, core: int, server: Server, interrupted_of: int) -> None:
    """With `interrupted_of` tokens to make, the server crashes after a third, and the client is killed after two."""
    client, interruptions, restarts = command.start(core), [1 / 3, 2 / 3] * bool(interrupted_of), 0
    try:
        while client.poll() != 0:
            time.sleep(0.2)
            if interruptions and server.finished_tokens() >= interruptions[0] * interrupted_of:
                server.crash() if len(interruptions) == 2 else _kill(client)
                del interruptions[0]
            elif client.poll():  # as its user would
                if (restarts := restarts + 1) > 3:
                    raise RuntimeError(
                        f"{command.words} keeps failing:\n{(command.folder / 'client.log').read_text()[-3000:]}"
                    )
                client = command.start(core)
    finally:
        _kill(client)


def _kill(client: subprocess.Popen[bytes]) -> None:
    """datatrove has a helper process, which would stay behind."""
    if client.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for process in (psutil.Process(client.pid), *psutil.Process(client.pid).children(recursive=True)):
                process.kill()
