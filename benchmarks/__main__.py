"""Run the named benchmarks, or the default set, and print a row for each figure. A missed target ends with status 1."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import (
    between,
    hosts,
    importing,
    nights,
    publishing,
    real,
    scale,
    scheduler,
    slots,
    targets,
    tuning,
    waste,
)
from benchmarks.harness import Figure
from benchmarks.load import build_model

Benchmark = Callable[[Path], Iterator[Figure]]  # takes the model's folder

DEFAULT: dict[str, Benchmark] = {
    "kept-tokens": waste.kept_tokens,
    "slots": slots.beside_peers,
    "long-first": slots.long_first,
    "many-slots": slots.many_slots,
    "several-hosts": hosts.several_hosts,
    "top-up": nights.top_up,
    "large-source": scale.large_source,
    "parsing": scheduler.parsing,
}
BY_NAME_ONLY: dict[str, Benchmark] = {
    "unequal-servers": slots.unequal_servers,
    "no-load-endpoint": slots.no_load_endpoint,
    "targets": targets.targets,
    "scheduler": scheduler.under_scheduler,
    "tunnel": between.tunnel,
    "router-ramp-up": between.router_ramp_up,
    "top-up-large": nights.large_top_up,
    "top-up-s3": nights.large_top_up_on_s3,
    "many-prompts": scale.many_prompts,
    "publishing": publishing.publishing,
    "importing": importing.importing,
    "real-sglang": real.real_sglang,
    "trials": real.trials,
    "tuning": tuning.tuning,
}
BENCHMARKS = DEFAULT | BY_NAME_ONLY
_VERDICTS = {True: "met", False: "**missed**", None: ""}


def main(names: list[str]) -> int:
    unknown = [name for name in names if name not in BENCHMARKS]
    if unknown:
        print(f"There is no benchmark {unknown[0]}. Choose from: {', '.join(BENCHMARKS)}.", file=sys.stderr)
        return 2
    status = 0
    with tempfile.TemporaryDirectory(prefix="tracemill-bench-") as scratch:
        _keep_files_in(Path(scratch))
        model = build_model()
        print("| Benchmark | Measure | Result | Target | |\n|---|---|---|---|---|", flush=True)
        for name in names or DEFAULT:
            began = time.monotonic()
            for figure in BENCHMARKS[name](model):
                cells = [f"`{name}`", figure.measure, figure.result, figure.target, _VERDICTS[figure.met]]
                print(f"| {' | '.join(cells)} |", flush=True)
                if figure.met is False:
                    status = 1
            print(f"{name} took {time.monotonic() - began:.0f} s.", file=sys.stderr)
    return status


def _keep_files_in(scratch: Path) -> None:
    """Give the benchmarks a TRACEMILL_HOME of their own. Only the installed CPU runtime is shared with the user's."""
    runtimes = Path(os.environ.get("TRACEMILL_HOME") or "~/.tracemill", "runtimes").expanduser().absolute()
    runtimes.mkdir(mode=0o700, parents=True, exist_ok=True)
    home = scratch / "home"
    home.mkdir(mode=0o700)
    (home / "runtimes").symlink_to(runtimes)
    os.environ.update(TRACEMILL_HOME=str(home), AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
    tempfile.tempdir = str(scratch)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
