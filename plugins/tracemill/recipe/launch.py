"""The recipe's `server.launch`: where a server runs, and of which processes it is made."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationInfo, field_validator, model_validator

from tracemill.recipe.fields import Count, HubIdOrFolder, Location, OneOrMore, Program, Seconds, Section

_SECRET_NAME = re.compile(r"(^|_)(key|secret|password|(hf|hub|api|auth|access|session)_token)$", re.I)
_USUAL_REPLICAS = 4
_IMAGE_FILES = {".sif": "apptainer", ".sqsh": "pyxis"}
_IMAGE_NAME = re.compile(r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.ASCII)
_NAME_A_DRAFTER = ("speculative_algorithm", "speculative_draft_model_path", "speculative_draft_model")
_OUR_JOB_OPTIONS = ("job_name", "output", "chdir", "export", "requeue", "nodes", "array", "wrap", "wait", "clusters")


def _one_spelling(args: Any) -> Any:
    if not isinstance(args, dict):
        raise ValueError("write the flags as a mapping, such as {tp_size: 8}")
    return {str(name).lstrip("-").replace("-", "_"): value for name, value in args.items()}


def _no_secrets(values: dict[str, Any]) -> dict[str, Any]:
    for name in values:
        if _SECRET_NAME.search(name):
            raise ValueError(
                f"{name} is a secret, and recipes are published. Set it in the worker's environment "
                "(the server's API key as SGLANG_API_KEY)"
            )
    return values


Flags = Annotated[dict[str, JsonValue], BeforeValidator(_one_spelling), AfterValidator(_no_secrets)]


class SshConnection(Section):
    connection: str


class Side(Section):
    replicas: Count = 1
    args: Flags = {}


class Slurm(Section):
    partition: str | None = None
    account: str | None = None
    gpus: int = Field(default=0, ge=0)  # on each node, as are the next two
    cpus: Count | None = None
    memory: str | None = None
    time: Seconds | None = None
    args: Flags = {}

    @field_validator("time", mode="before")
    @classmethod
    def _with_a_unit(cls, value: Any, info: ValidationInfo) -> Any:
        """To Slurm a bare number is minutes, and to us seconds. A stored recipe has no context."""
        if info.context is not None and value is not None and not str(value).strip().endswith(tuple("smhd")):
            raise ValueError("write the time limit with its unit, such as 90m, 12h or 2d")
        return value

    @field_validator("args")
    @classmethod
    def _not_ours(cls, args: dict[str, Any]) -> dict[str, Any]:
        for name in args:
            if name in _OUR_JOB_OPTIONS:
                raise ValueError(f"{name} is tracemill's to set. For several nodes, set server.launch.nodes")
        return args


class Launch(Section):
    ssh: list[str | SshConnection] = []
    ssh_config: Location | None = None
    slurm: Slurm | None = None
    replicas: Count | Literal["auto"] = 1
    nodes: Count = 1
    prefill: Side | None = None
    decode: Side | None = None
    args: Flags = {}
    cookbook: bool | str | None = None
    python: Program | None = None
    image: Program | None = None
    engine: Literal["auto", "apptainer", "pyxis", "docker", "podman"] = "auto"
    engine_args: Annotated[list[str], OneOrMore] = []
    mounts: Annotated[list[str], OneOrMore] = []
    device: Literal["auto", "cpu", "gpu"] = "auto"
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    env: Annotated[dict[str, str], AfterValidator(_no_secrets)] = {}
    model_path: Location | None = None
    drafter: HubIdOrFolder | None = None
    ready_timeout: Seconds = 3600
    gpu_wait: Seconds = 600
    max_restarts: int = Field(default=5, ge=0)

    @field_validator("ssh", mode="before")
    @classmethod
    def _hosts(cls, value: Any) -> Any:
        hosts = value if isinstance(value, list) else [value]
        for host in hosts:
            if isinstance(host, dict | SshConnection):
                continue
            if not re.fullmatch(r"(\w[\w.+@-]*@)?(\w[\w.-]*|\[[0-9a-fA-F:]+\])(:\d{1,5})?", str(host or ""), re.ASCII):
                raise ValueError(
                    "write each host as gpu1, root@10.0.0.2, root@10.0.0.2:2222 or {connection: ID}. Other options of "
                    "ssh go in ~/.ssh/config, or in the file that server.launch.ssh_config names"
                )
        if len({repr(host) for host in hosts}) < len(hosts):
            raise ValueError("a host is listed twice. For several servers on one host, set server.launch.replicas")
        return hosts

    @field_validator("python", "model_path", mode="wrap")
    @classmethod
    def _in_the_hosts_home(cls, value: Any, resolve: Any, info: ValidationInfo) -> Any:
        return value if info.data.get("ssh") and str(value).startswith("~/") else resolve(value)

    @field_validator("image", mode="wrap")
    @classmethod
    def _name_or_file(cls, value: Any, resolve: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return resolve(value)
        if value.endswith(tuple(_IMAGE_FILES)) and "://" not in value:
            if value.startswith("~/") and info.data.get("ssh"):
                return value
            return resolve(value if "/" in value else f"./{value}")
        name = value.removeprefix("docker://")
        if name.startswith(("-", ".")) or not _IMAGE_NAME.fullmatch(name):
            raise ValueError(
                "write an image's name, such as lmsysorg/sglang:v1.0.1, or the path of a .sif or .sqsh file"
            )
        return name

    @field_validator("engine_args")
    @classmethod
    def _without_secrets(cls, words: list[str]) -> list[str]:
        _no_secrets(dict.fromkeys(re.findall(r"(\w+)=", " ".join(words))))
        return words

    @field_validator("mounts")
    @classmethod
    def _source_and_target(cls, mounts: list[str]) -> list[str]:
        for mount in mounts:
            if not re.fullmatch(r"~?/[^:,]*(:/[^:,]+)?(:ro)?", mount):
                raise ValueError(f"write {mount!r} with full paths, as /data, /data:ro or /data:/inside")
        return mounts

    @model_validator(mode="after")
    def _suits_the_image(self) -> Self:
        if self.image is None:
            for name in ("engine", "engine_args", "mounts"):
                if getattr(self, name) not in ("auto", []):
                    raise ValueError(f"{name} has no effect without image")
            return self
        for suffix, engine in _IMAGE_FILES.items():
            if self.image.endswith(suffix) and self.engine not in ("auto", engine):
                raise ValueError(f"{self.engine} can't run a {suffix} file. Take out engine, or name another image")
        return self

    @model_validator(mode="after")
    def _one_drafter(self) -> Self:
        every = [self.args, *(side.args for side in (self.prefill, self.decode) if side)]
        for name in _NAME_A_DRAFTER:
            if self.drafter and any(name in args for args in every):
                raise ValueError(f"{name} follows from drafter. Take it out of args")
        return self

    def with_drafter(self, drafter: str | None) -> "Launch":
        """This launch with another drafter, or with no speculation at all."""

        def kept(args: dict[str, Any]) -> dict[str, Any]:
            dropped = _NAME_A_DRAFTER if drafter else [name for name in args if name.startswith("speculative_")]
            return {name: value for name, value in args.items() if name not in dropped}

        changes: dict[str, Any] = {"drafter": drafter, "args": kept(self.args)}
        for name, side in (("prefill", self.prefill), ("decode", self.decode)):
            if side:
                changes[name] = side.model_copy(update={"args": kept(side.args)})
        return self.model_copy(update=changes)

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if (self.prefill is None) != (self.decode is None):
            raise ValueError("give both prefill and decode, or neither. Write {} for a side with no settings")
        shapes = {"replicas": self.replicas != 1, "nodes": self.nodes > 1, "prefill": self.prefill}
        if len(given := [name for name, is_set in shapes.items() if is_set]) > 1:
            raise ValueError(
                f"{' and '.join(given)} can't be combined. Each host in ssh, or each group of `nodes` hosts, gets a "
                "server of its own, and prefill and decode have their own replicas"
            )
        if self.slurm and len(self.ssh) > 1:
            raise ValueError("with slurm, ssh names one host: the login node")
        if self.nodes > 1 and not self.slurm and (not self.ssh or len(self.ssh) % self.nodes):
            raise ValueError(
                f"with nodes: {self.nodes}, list that many hosts in ssh, or a multiple of it, or use slurm"
            )
        if self.ssh_config and not self.ssh:
            raise ValueError("ssh_config has no effect without ssh")
        return self

    @property
    def host_groups(self) -> int:
        """How many hosts, or groups of hosts, have servers of their own."""
        return 1 if self.slurm else max(1, len(self.ssh) // self.nodes)

    @property
    def likely_replicas(self) -> int:
        """How many servers will likely generate on one host, before that host has been seen."""
        if self.replicas == "auto":
            return _USUAL_REPLICAS
        return self.decode.replicas if self.decode else self.replicas
