"""What an earlier release's run has left, for its page."""

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.results import Projection, Validation


def read_projection(run: RunFolder, validation: Validation | None) -> Projection | None:
    """None for a stopped trial, whose replies are no fair sample of lengths."""
    if validation and validation.total.pending:
        return None
    return run.read("projection.json", Projection)
