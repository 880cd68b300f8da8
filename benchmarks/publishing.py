"""Validating and publishing a billion tokens with an export: as Airflow's tasks, and as `tracemill run` does it."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.filling import fill_journal
from benchmarks.harness import PYTHON, ROOT, Command, Figure, Usage, free_port, new_folder, scaled
from benchmarks.load import read_manifest, require_published, write_prompts, write_recipe

_ROWS = 250_000
_REPLY_TOKENS = 4000
_RELEASE = "f6a8762"  # the last that published in one task


class _Cost(NamedTuple):
    usage: Usage
    disk_gigabytes: float  # the most that was seen in TMPDIR


class _DataSet:
    """Replies that have never been published. Each measurement begins with a fresh copy of them."""

    def __init__(self, model: Path, rows: int) -> None:
        self.rows = rows
        self.tokens = f"{rows * _REPLY_TOKENS:,} tokens"
        self._model = model
        self._prompts = write_prompts(np.full(rows, _REPLY_TOKENS))
        self.folder = self._prompts.parent
        self._checksums: set[str] = set()  # of the shards and exports, as today's code first wrote them
        fill_journal(self._recipe())
        (self.folder / "out").rename(self.folder / "filled")

    def as_tasks(self) -> dict[str, list[_Cost]]:
        """Each task in a process of its own, one after the other."""
        self._begin(self._recipe())
        costs = {"validate": [self._step("validate")]}
        count = int((self.folder / "batches.json").read_text())
        for step in ("shuffle", "write"):
            costs[step] = [self._step(step, batch, count) for batch in range(count)]
        costs["publish"] = [self._step("publish")]
        self._require_the_same_version()
        return costs

    def as_command(self, processes: int) -> _Cost:
        self._begin(self._recipe(parallel_writers=processes))
        cost = self._step("conclude")
        self._require_the_same_version()
        return cost

    def as_the_release(self) -> _Cost:
        code = new_folder()
        archive = subprocess.check_output(["git", "archive", _RELEASE, "plugins"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=code, check=True)
        (code / "plugins/rensa.py").write_text("RMinHash = None")  # which it imports, for near-duplicates only
        self._begin(self._recipe(), code / "plugins")
        cost = self._step("conclude", code=code / "plugins")
        require_published(read_manifest(self.folder), self.rows)
        return cost

    def _recipe(self, **output: Any) -> Path:
        output |= {"uri": str(self.folder / "out"), "exports": ["speculators"]}
        no_server = [f"http://127.0.0.1:{free_port()}"]
        return write_recipe(self._prompts, self._model, no_server, generate={"chunk_size": 1000}, output=output)

    def _begin(self, recipe: Path, code: Path | None = None) -> None:
        shutil.rmtree(recipe.with_name("out"), ignore_errors=True)
        shutil.copytree(recipe.with_name("filled"), recipe.with_name("out"), copy_function=os.link)
        self._step("plan", code=code)

    def _step(self, step: str, *numbers: int, code: Path | None = None) -> _Cost:
        temporary = new_folder()
        env = {"TMPDIR": str(temporary)} | ({"PYTHONPATH": str(code)} if code else {})
        words = [PYTHON, "-P", ROOT / "benchmarks/publish_steps.py", step, self.folder / "bench.yaml", *numbers]
        most = 0
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(Command(words, self.folder, env).run)
            while wait([running], 0.1).not_done:
                with suppress(FileNotFoundError):
                    most = max(most, sum(path.stat().st_size for path in temporary.rglob("*")))
        return _Cost(running.result(), most / 1e9)

    def _require_the_same_version(self) -> None:
        manifest = read_manifest(self.folder)
        require_published(manifest, self.rows)
        checksums = {f"{file['path']} {file['sha256']}" for file in manifest["files"] if "content" in file}
        self._checksums = self._checksums or checksums
        if checksums != self._checksums:
            raise RuntimeError("The shards or exports differ from those of the measurement before.")


def publishing(model: Path) -> Iterator[Figure]:
    small = _DataSet(model, scaled(_ROWS // 10))
    tenth = small.as_command(processes=1).usage
    shutil.rmtree(small.folder)
    dataset = _DataSet(model, scaled(_ROWS))
    yield from _limits(dataset)

    one = dataset.as_command(processes=1).usage
    growth = one.seconds / tenth.seconds
    yield Figure(
        measure=f"One worker's time for {dataset.tokens}, against a tenth of them",
        result=f"{growth:.1f} times ({_times(one)}; {_times(tenth)})",
        target="at most 11 times",
        met=growth <= 11,
    )
    two = dataset.as_command(processes=2).usage
    gain = one.seconds / two.seconds
    yield Figure(
        measure="Two workers' speed, against one's",
        result=f"{gain:.2f} times ({_times(two)})",
        target="at least 1.6 times",
        met=gain >= 1.6,
    )
    before, disk = dataset.as_the_release()
    share = one.seconds / before.seconds
    yield Figure(
        measure=f"One worker's time, against that of {_RELEASE}",
        result=f"{share:.2f} times ({_times(before)}, {before.gigabytes:.2f} GB of memory, {disk:.1f} GB of TMPDIR)",
        target="at most 1.0 times",
        met=share <= 1,
    )
    shutil.rmtree(dataset.folder)


def _limits(dataset: _DataSet) -> Iterator[Figure]:
    tasks = {step: costs for step, costs in dataset.as_tasks().items() if costs}
    memory = {step: max(cost.usage.gigabytes for cost in costs) for step, costs in tasks.items()}
    disk = {step: max(cost.disk_gigabytes for cost in costs) for step, costs in tasks.items()}
    for what, by_step, limit in (("memory", memory, 1.5), ("temporary disk", disk, 2)):
        yield Figure(
            measure=f"The most {what} of a task, for {dataset.tokens} with an export",
            result=", ".join(f"`{step}` {gigabytes:.2f} GB" for step, gigabytes in by_step.items()),
            target=f"at most {limit} GB",
            met=max(by_step.values()) <= limit,
        )
    seconds = {step: sum(cost.usage.cpu_seconds for cost in costs) for step, costs in tasks.items()}
    yield Figure(
        measure=f"The CPU time of those tasks, in {len(tasks.get('write', []))} batches",
        result=", ".join(f"`{step}` {total:.0f} s" for step, total in seconds.items()),
    )


def _times(usage: Usage) -> str:
    return f"{usage.seconds:.0f} s, of CPU time {usage.cpu_seconds:.0f} s"
