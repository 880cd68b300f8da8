"""What the manifests of earlier releases leave out."""

from typing import Any

import pydantic

from tracemill.dataset.versions.manifest import DUPLICATED, Manifest
from tracemill.recipe import Recipe


def full_recipe(manifest: Manifest) -> dict[str, Any]:
    """The version's recipe, with the default of each key that its release did not have."""
    try:
        return Recipe.model_validate(manifest.recipe).stored()
    except pydantic.ValidationError:  # a newer release has keys that we don't, or a value has been made private
        return manifest.recipe


def unlisted_duplicates(manifest: Manifest) -> int:
    """How many duplicates the version counts without having a list of them."""
    has_list = any(file.stem == DUPLICATED for file in manifest.files)
    return 0 if has_list else manifest.counts.duplicate
