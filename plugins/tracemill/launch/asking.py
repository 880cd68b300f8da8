"""Puts a plan's questions to the SGLang on a host."""

import logging
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import TypeVar

import msgspec

from tracemill.digest import digest
from tracemill.errors import FatalError
from tracemill.launch.agent import environment, images, resolver
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.gpus import Gpu
from tracemill.launch.agent.survey import VISIBLE_DEVICES, Survey
from tracemill.launch.plan.answers import Devices, Resolution
from tracemill.launch.plan.flags import to_argv
from tracemill.launch.plan.process import PlannedProcess
from tracemill.launch.plan.runtime import Runtime, choose_runtime
from tracemill.launch.plan.topology import Site, Topology
from tracemill.launch.reach.hosts import Host

log = logging.getLogger(__name__)

T = TypeVar("T")

_ON_THE_CPU = "To run on the CPU instead, set server.launch.device: cpu."


@dataclass
class Asker:
    topology: Topology
    host: Host
    survey: Survey
    small_files: Callable[[PlannedProcess], dict[str, str]]  # brings them there, and returns the flags that name them
    stop: threading.Event
    _ready: list[Interpreter] = field(default_factory=list, init=False)
    _paths: dict[str, str] = field(default_factory=dict, init=False)
    _asked: list[str] = field(default_factory=list, init=False)  # the questions' keys

    def site(self, installs: bool) -> Site:
        """The host as its SGLang sees it. Without `installs`, our CPU runtime is neither installed nor asked."""
        launch = self.topology.launch
        runtime = choose_runtime(launch, self.survey)
        if not runtime.on_cpu:
            return self._with_devices(runtime)
        if launch.device == "auto" and self.survey.sglang_python:  # it knows more kinds of device than we do
            with suppress(FatalError):
                site = self._with_devices(choose_runtime(launch.model_copy(update={"device": "gpu"}), self.survey))
                if site.survey.gpus:
                    return site
        if runtime.python == self.survey.cpu_python and not installs:
            return Site(self.survey, runtime)
        return Site(self.survey, runtime, resolve=self._resolve)

    def login_site(self, installs: bool) -> Site:
        """A Slurm node as far as the login node tells, which is only whether SGLang takes the flags."""
        runtime = choose_runtime(self.topology.launch, self.survey)
        if runtime.python == self.survey.cpu_python and not installs:
            return Site(self.survey, runtime)
        if runtime.image and not self.host.call(images.has_engine, runtime.image):
            return Site(self.survey, runtime, lacks_engine=True)
        return Site(self.survey, runtime, resolve=self._parse)

    def forget_failures(self) -> None:
        """After a refusal, whose cause the user may mend at once."""
        if self._asked:
            self.host.call(resolver.forget_failures, self._asked)

    def _with_devices(self, runtime: Runtime) -> Site:
        launch = self.topology.launch
        survey = self.survey
        sign = None  # of a GPU
        if survey.gpus:
            sign = f"nvidia-smi lists {len(survey.gpus)}"
        elif survey.no_gpu and survey.no_gpu.suspicious:
            sign = survey.no_gpu.why
        try:
            devices = self._ask(Devices, runtime.interpreter(launch.env), "devices", [self._cookbook_name()])
        except FatalError as error:
            if survey.gpus or not sign:
                raise
            raise FatalError(f"{error} The host seems to have a GPU, since {sign}. {_ON_THE_CPU}") from None
        if not devices.count and sign and launch.args.get("device") != "cpu":
            self.forget_failures()
            raise FatalError(
                self.host.said(
                    f"SGLang {devices.version} sees no GPU, though the host seems to have one: {sign}. Check the "
                    f"driver, that this SGLang is built for it, and CUDA_VISIBLE_DEVICES. {_ON_THE_CPU}"
                )
            )
        if devices.count and not survey.gpus:
            survey = replace(survey, gpus=self._gpus_of(devices), no_gpu=None)
        return Site(survey, runtime, devices.commands, self._resolve)

    def _cookbook_name(self) -> str:
        model, wish = self.topology.model, self.topology.launch.cookbook
        if isinstance(wish, str):
            return wish
        if wish is False or (wish is None and not model.cookbook):
            return ""
        return PurePath(model.path).name if model.path.startswith(("/", "~")) else model.path

    def _gpus_of(self, devices: Devices) -> list[Gpu]:
        """Devices that nvidia-smi doesn't list. Their ids keep two of our servers off the same one."""
        variables = self.survey.variables | self.topology.launch.env
        named = next((variables[name].split(",") for name in VISIBLE_DEVICES if variables.get(name)), None)
        labels = [str(label).strip() for label in named or range(devices.count)][: devices.count]
        return [Gpu(label, f"{devices.name} {label}", used_mib=0, total_mib=devices.mib) for label in labels]

    def _resolve(self, process: PlannedProcess) -> Resolution:
        if process.role == "router":
            return self._ask(Resolution, process.interpreter, "router", to_argv(process.flags))
        if not self._paths:  # once for all tries, since a folder's weights are sampled
            self._make_ready(process.interpreter)  # the download runs in it
            self._paths = self.small_files(process)
        return self._ask(Resolution, process.interpreter, "resolve", to_argv(self._paths | process.flags))

    def _parse(self, process: PlannedProcess) -> Resolution | None:
        if process.role == "router":
            return self._resolve(process)
        try:
            return self._ask(Resolution, process.interpreter, "parse", to_argv({"model_path": "-"} | process.flags))
        except FatalError as error:
            if not re.search(r"cannot import.*(libcuda|CUDA|GPU)", str(error), re.S):
                raise
            log.info("SGLang can't be imported without a GPU, so its flags are checked on the nodes.")
            return None

    def _ask(self, answer: type[T], interpreter: Interpreter, question: str, arguments: list[str]) -> T:
        self._make_ready(interpreter)
        survey = self.survey
        depends_on = [[gpu.uuid for gpu in survey.gpus], survey.variables, self.topology.model.parts["config"]]
        key = digest(interpreter, question, arguments, depends_on)
        self._asked.append(key)
        return msgspec.convert(self.host.call(resolver.ask, interpreter, question, arguments, key, self.stop), answer)

    def _make_ready(self, interpreter: Interpreter) -> None:
        if interpreter not in self._ready:
            self.host.call(environment.make_ready, interpreter, self.topology.launch.prefill is not None, self.stop)
            self._ready.append(interpreter)
