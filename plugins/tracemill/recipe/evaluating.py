"""What the command and the operator take for an evaluation."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from tracemill.errors import UsageError
from tracemill.recipe.fields import HubIdOrFolder, Section
from tracemill.recipe.schema import Recipe

ROWS = 64
SECONDS = 30.0


class Order(Section):
    drafter: str
    against: str | None = None  # another drafter, which gets the same prompts
    version: str | None = None  # that the drafter was trained on. Otherwise it may have seen any.
    rows: Annotated[int, Field(ge=1, le=10_000)] = ROWS  # of each source
    seconds: Annotated[float, Field(ge=0, le=3600)] = SECONDS  # for which each load is timed


def order_for(recipe: Recipe, folder: Path, **given: Any) -> Order:
    """Paths lead from `folder`. An attached server's drafter is on that server's host, so it stays as written."""
    given = {name: value for name, value in given.items() if value not in (None, "")}
    if recipe.server.launch:
        given |= {name: drafter_path(str(given[name]), folder) for name in ("drafter", "against") if name in given}
    try:
        return Order(**given)
    except ValidationError as error:
        raise UsageError(" ".join(f"{each['loc'][0]}: {each['msg']}." for each in error.errors())) from None


def drafter_path(written: str, folder: Path) -> str:
    """A Hub id, or a full path."""
    try:
        return TypeAdapter(HubIdOrFolder).validate_python(written, context={"folder": folder})
    except ValidationError:
        raise UsageError("A drafter is a folder on this host, or an id on the Hub. Download any other first.") from None
