"""All that has to be right on a host before a server's process starts there."""

import logging
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tracemill.digest import digest
from tracemill.errors import FatalError, UsageError
from tracemill.launch.agent import environment, resolver, weights
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.weights import HubModel
from tracemill.launch.plan.fit import assess
from tracemill.launch.plan.flags import flag_problem, to_argv
from tracemill.launch.plan.topology import PlannedProcess, PlannedServer, Topology
from tracemill.launch.reach.hosts import Host
from tracemill.model import files
from tracemill.model.weight_files import WeightFile, small_names

log = logging.getLogger(__name__)


def check_flags(
    host: Host, interpreter: Interpreter, flags: dict[str, Any], stop: threading.Event, package: str = "sglang"
) -> None:
    """Hold the flags against the parser that is installed on that host."""
    argv = to_argv(flags)
    cache_key = digest(interpreter.python, package, argv)
    answer = host.call(resolver.ask_parser, interpreter, package, argv, cache_key, stop)
    if problem := flag_problem(flags, answer, resolver.program_name(package)):
        raise UsageError(host.said(problem))


class Preparation:
    """The servers of a host group share one, so that they don't each download the weights or repeat a warning."""

    def __init__(
        self, topology: Topology, servers: list[PlannedServer], hosts: Sequence[Host], hub_token: str | None
    ) -> None:
        self._topology = topology
        self._processes = [process for server in servers for process in server]
        self._hosts = hosts
        self._hub_token = hub_token
        self._lock = threading.Lock()
        self._said: set[str] = set()

    def check_fit(self) -> None:
        """Check all processes at once. Replicas that don't all fit are a mistake, not a reason to run on fewer."""
        sentences = []
        for process in self._processes:
            host = self._hosts[process.host]
            fit = assess(self._topology.model, self._topology.size, process, self._processes)
            if fit.problems:
                raise FatalError(host.said(" ".join(fit.problems)))
            sentences += [(logging.INFO, host.said(note)) for note in fit.notes]
            sentences += [(logging.WARNING, host.said(warning)) for warning in fit.warnings]
        with self._lock:
            for level, sentence in sentences:
                if sentence not in self._said:
                    self._said.add(sentence)
                    log.log(level, "%s", sentence)

    def check_program(self, process: PlannedProcess, stop: threading.Event) -> None:
        """See that the process's program is installed on its host, and takes its flags."""
        host = self._hosts[process.host]
        disaggregated = self._topology.launch.prefill is not None
        with self._lock:
            host.call(environment.make_ready, process.interpreter, disaggregated, stop)
            if process.role == "router":
                check_flags(host, process.interpreter, process.flags, stop, package="sglang-router")
                return
            flags = {"model_path": "model", **process.flags}
            if "base_gpu_id" in flags:
                flags["base_gpu_id"] = 0  # so that one check serves all replicas
            check_flags(host, process.interpreter, flags, stop)

    def fetch(self, process: PlannedProcess, stop: threading.Event) -> dict[str, str]:
        """See that the model is on the process's host. Returns the flags that name its folders there."""
        model = self._topology.model
        host = self._hosts[process.host]

        def download(repo: str, commit: str | None, wanted: list[WeightFile]) -> str:
            folder = files.small_files(repo, commit, self._hub_token)
            hub_model = HubModel(
                repo=repo,
                commit=commit,
                pointer=files.pointer_name(repo, commit),
                small_files=small_names(file.name for file in folder.iterdir()),
                token=self._token_for_hosts,
            )
            return host.call(weights.download, process.interpreter, hub_model, wanted, stop)

        with self._lock:
            path = self._topology.launch.model_path or model.path
            if files.is_local(path) or path.startswith("~"):
                paths = {"model_path": host.call(weights.check_weights, path, model.weights)}
            else:
                paths = {"model_path": download(path, model.commit, model.weights)}
            if model.tokenizer_path == model.path:
                return paths
            if files.is_local(model.tokenizer_path):
                return paths | {"tokenizer_path": model.tokenizer_path}
            return paths | {"tokenizer_path": download(model.tokenizer_path, model.tokenizer_commit, wanted=[])}

    @cached_property
    def _token_for_hosts(self) -> str | None:
        """A host may have no login of its own, so it is given the worker's."""
        from huggingface_hub import get_token

        return self._hub_token or get_token()
