"""Versions get passed around. What they say of where they were made leaves out hosts, logins and home folders."""

import getpass
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tracemill.dataset.sessions import Session
from tracemill.dataset.versions.manifest import Manifest

_PATH = re.compile(r"(?<![\w./~:-])/[^\s'\"`,;)]+")
_HOME = re.compile(r"/root(?=/|$)|(/[^/]+)*?/(home\d*|homes|[Uu]sers)/[^/]+")
_USERS_OWN_TEXT = ("template", "system", "template_kwargs", "where", "examples", "matches", "columns")
_LAUNCHED = "a launched server"


class Privacy:
    def __init__(self, recipe: dict[str, Any]) -> None:
        """`recipe`: as it is stored."""
        launch = recipe["server"].get("launch") or {}
        hosts = [host for host in launch.get("ssh", []) if isinstance(host, str)]
        self._logins = {host.rpartition("@")[0] for host in hosts} - {""}
        self._hosts = {re.sub(r"^.*@|:\d+$", "", host) for host in hosts}
        with suppress(KeyError, OSError):  # a container's user may have no name
            self._logins.add(getpass.getuser())
        self._launched = bool(launch)

    def path(self, path: str) -> str:
        """The path with ~ for a home folder, and $USER for a folder that is named after a login."""
        if not path.startswith("/"):
            return path
        home = Path.home()
        if home != Path("/") and Path(path).is_relative_to(home):
            path = "~" + path.removeprefix(str(home))
        elif found := _HOME.match(path):
            path = "~" + path[found.end() :]
        return "/".join("$USER" if part in self._logins else part for part in path.split("/"))

    def text(self, text: str) -> str:
        for host in self._hosts:  # as an error may name it
            text = text.replace(f"//{host}:", "//***:")
        return _PATH.sub(lambda found: self.path(found[0]), text)

    def session(self, session: Session) -> Session:
        url = _LAUNCHED if session.launch_args or (self._launched and not session.imported) else session.url
        checks = [replace(check, detail=check.detail.replace(session.url, url)) for check in session.preflight]
        content = msgspec.to_builtins(replace(session, url=url, preflight=checks))
        return msgspec.convert(self._within(content), Session)

    def manifest(self, manifest: Manifest) -> Manifest:
        content = self._within(msgspec.to_builtins(replace(manifest, servers=[])))
        return replace(
            msgspec.convert(content, Manifest),
            recipe=self.recipe(manifest.recipe),
            servers=list(map(self.session, manifest.servers)),
        )

    def recipe(self, recipe: dict[str, Any]) -> dict[str, Any]:
        content: dict[str, Any] = self._within(recipe)
        if launch := content["server"].get("launch"):
            if launch.get("ssh"):
                launch["ssh"] = [f"host-{number + 1}" for number in range(len(launch["ssh"]))]
            if slurm := launch.get("slurm"):  # its other options name nodes, people and mailboxes
                slurm |= {"account": slurm["account"] and "***", "args": dict.fromkeys(slurm["args"], "***")}
        return content

    def _within(self, value: Any) -> Any:
        """A copy of a JSON value, with every path and text in it made private."""
        if isinstance(value, dict):
            return {key: item if key in _USERS_OWN_TEXT else self._within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._within, value))
        if isinstance(value, str):
            return self.path(value) if value.startswith("/") else self.text(value)
        return value


def on_this_host(path: str) -> str:
    """A published path, as it would be for this user."""
    if path.startswith("~/"):
        path = f"{Path.home()}{path[1:]}"
    return path.replace("$USER", getpass.getuser()) if "$USER" in path else path
