"""A setting as lines of a recipe."""

from copy import deepcopy
from typing import Any

import yaml

from tracemill.dataset.runs.tuning import Setting
from tracemill.launch.plan.parallel import spelled_out
from tracemill.recipe.launch import Launch


def with_setting(stored: dict[str, Any], setting: Setting) -> dict[str, Any]:
    """A stored recipe, with a setting over it."""
    content = deepcopy(stored)
    server = content["server"]
    if setting.without_drafter:
        server["launch"] = Launch.model_validate(server["launch"]).with_drafter(None).model_dump(mode="json")
    launch = server["launch"]
    for name, value in setting.args.items():
        side = launch["prefill" if name == "chunked_prefill_size" else "decode"] or launch
        side["args"] = spelled_out(side["args"]) | {name: value}
    if setting.replicas:
        launch["replicas"] = setting.replicas
    if setting.any_concurrency:
        content["generate"]["concurrency"] = None
    return content


def lines_for(stored: dict[str, Any], setting: Setting) -> str:
    """The keys that a setting changes, each with its whole value, so that pasting them drops none of the flags."""
    before = stored["server"]["launch"]
    after = with_setting(stored, setting)["server"]["launch"]
    launch = {key: value for key, value in after.items() if value != before.get(key)}
    lines: dict[str, Any] = {"server": {"launch": launch}} if launch else {}
    if setting.any_concurrency:
        lines["generate"] = {"concurrency": "auto"}
    return yaml.safe_dump(lines, sort_keys=False) if lines else ""
