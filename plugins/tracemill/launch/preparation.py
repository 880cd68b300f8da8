"""All that has to be right on a host before a server's process starts there."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from tracemill.errors import FatalError, UsageError
from tracemill.launch.agent import weights
from tracemill.launch.agent.survey import Survey
from tracemill.launch.agent.weights import HubModel
from tracemill.launch.asking import Asker
from tracemill.launch.drafter_copies import copy_drafter
from tracemill.launch.plan.fit import Fit, assess
from tracemill.launch.plan.process import PlannedProcess
from tracemill.launch.plan.topology import PlannedServer, Topology
from tracemill.launch.reach.hosts import Host
from tracemill.model import files
from tracemill.model.weight_files import WeightFile, small_names

log = logging.getLogger(__name__)


class Preparation:
    """The servers of a host group share one, so that they don't each download the weights or repeat a warning."""

    def __init__(
        self, topology: Topology, hosts: Sequence[Host], hub_token: str | None, on_login_node: bool = False
    ) -> None:
        """`on_login_node`: each of the hosts is Slurm's login node, in place of a node that is not known yet."""
        self._topology = topology
        self._hosts = hosts
        self._hub_token = hub_token
        self._on_login_node = on_login_node
        self._processes: list[PlannedProcess] = []
        self._lock = threading.Lock()
        self._said: set[str] = set()
        self.lacks_engine = False  # `plan` has found a login node that can't run the image

    def plan(self, surveys: Sequence[Survey], stop: threading.Event, installs: bool = True) -> list[PlannedServer]:
        """The servers, with flags that the SGLang on each host has judged. No weights are downloaded."""
        small_files = partial(self.fetch, stop=stop, with_weights=False)
        hosts = zip(self._hosts, surveys, strict=True)
        askers = [Asker(self._topology, host, survey, small_files, stop) for host, survey in hosts]
        sites = [asker.login_site(installs) if self._on_login_node else asker.site(installs) for asker in askers]
        self.lacks_engine = sites[0].lacks_engine
        servers = self._topology.plan_servers(sites)
        self._processes = [process for server in servers for process in server]
        if any(self.fit_of(process, self._processes).problems for process in self._processes):
            for asker in askers:
                asker.forget_failures()
        return servers

    def fit_of(self, process: PlannedProcess, group: Sequence[PlannedProcess]) -> Fit:
        """`group` has all the planned processes."""
        fit = assess(self._topology.demand, process, group)
        if self._on_login_node and fit.lacks_memory:  # the nodes' memory is not the login node's
            return replace(fit, problems=[])
        return fit

    def check_fit(self) -> None:
        """Check all processes at once. Replicas that don't all fit are a mistake, not a reason to run on fewer."""
        sentences = []
        for process in self._processes:
            host = self._hosts[process.host]
            fit = self.fit_of(process, self._processes)
            if fit.problems:
                raise (UsageError if fit.has_wrong_flag else FatalError)(host.said(" ".join(fit.problems)))
            sentences += [(logging.INFO, host.said(note)) for note in fit.notes]
            sentences += [(logging.WARNING, host.said(warning)) for warning in fit.warnings]
        with self._lock:
            for level, sentence in sentences:
                if sentence not in self._said and not self._on_login_node:  # the nodes will tell more
                    self._said.add(sentence)
                    log.log(level, "%s", sentence)

    def fetch(self, process: PlannedProcess, stop: threading.Event, with_weights: bool = True) -> dict[str, str]:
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
                paths = {"model_path": download(path, model.commit, model.weights if with_weights else [])}
            if self._topology.drafter:
                folder = copy_drafter(host, model, self._hub_token, stop, with_weights=with_weights)
                paths["speculative_draft_model_path"] = folder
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
