"""Bring a drafter from the worker to the host that serves it."""

import logging
import threading
import uuid

from tracemill.errors import Stopped
from tracemill.launch.agent import drafters
from tracemill.launch.reach.hosts import Host
from tracemill.model import files
from tracemill.model.drafting import contents_of
from tracemill.model.spec import ModelSpec
from tracemill.model.weight_files import weight_names
from tracemill.storage.base import opened

log = logging.getLogger(__name__)

_PIECE_BYTES = 1 << 20  # small, since the link's other calls wait behind it


def copy_drafter(
    host: Host, model: ModelSpec, hub_token: str | None, stop: threading.Event, *, with_weights: bool
) -> str:
    """Send what the host lacks of the model's drafter. Returns its folder there."""
    drafter = model.drafter
    assert drafter
    folder, present = host.call(drafters.open_copy, drafter.id)
    unwanted = [] if with_weights else weight_names([file.name for file in drafter.files])
    missing = [file for file in drafter.files if file.name not in (*present, *unwanted)]
    if not missing:
        return folder
    if with_weights:
        size = sum(file.size for file in missing)
        log.info("%s", host.said(f"Copying the drafter {drafter.path} ({size / 1e6:,.0f} MB)"))
    target_config = files.read_config(model.path, model.commit, hub_token)
    contents = contents_of(drafter, target_config, hub_token)
    parts = {file: uuid.uuid4().hex for file in missing}
    for file, part in parts.items():
        with opened(contents[file.name]) as content:
            for offset in range(0, file.size or 1, _PIECE_BYTES):
                if stop.is_set():
                    raise Stopped
                host.call(drafters.add_piece, drafter.id, part, offset, content.read(_PIECE_BYTES))
    contents_of(drafter, target_config, hub_token)  # raises if a trainer has written over it meanwhile
    for file, part in parts.items():
        host.call(drafters.finish_file, drafter.id, part, file.name)
    return folder
