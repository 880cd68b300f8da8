"""The names of the built-in checks, exports and families.

Their tables need libraries that a DAG file must not import, so the names are repeated here. A test holds the two equal.
"""

from collections.abc import Collection

from tracemill.errors import UsageError, suggestion
from tracemill.recipe.schema import Recipe

CHECK_NAMES = (
    *("truncated", "repetition", "request_failed", "prompt_incomplete", "tool_call_invalid"),
    *("reasoning_unsplit", "reasoning_unclosed", "reasoning_empty", "answer_empty", "stray_marker"),
)
EXPORT_NAMES = ("specforge", "speculators", "sft", "messages")
FAMILY_NAMES = (
    *("deepseek-r1", "deepseek-v3.1", "deepseek-v3.2", "deepseek-v4", "deepseek-v4.1"),
    *("glm-4.5", "glm-4.7", "glm-5", "kimi-k2-thinking", "kimi-k2.5", "minimax-m2", "minimax-m3"),
    *("qwen3", "qwen3-coder", "qwen3-instruct", "qwen3-vl-instruct", "qwen3-vl-thinking", "qwen3.5"),
    *("gemma-4", "gpt-oss", "mistral-reasoning", "nemotron-3", "phi-4-mini-reasoning", "smollm3", "generic"),
)


def require_known_names(recipe: Recipe, checks: Collection[str] = CHECK_NAMES) -> None:
    """This is no part of the schema, so that a run which a newer release has begun can still be read."""
    validation = recipe.validation
    for name in validation.custom:
        if name in checks:
            raise UsageError(f"validate.custom.{name} has the name of a built-in check. Choose another.")
    known = [*checks, *validation.custom]
    for name in validation.checks:
        if name not in known:
            raise UsageError(f"validate.checks.{name}: unknown check. {suggestion(name, known)}")
    for name in recipe.output.exports:
        if name not in EXPORT_NAMES:
            raise UsageError(f"output.exports: there is no export {name!r}. {suggestion(name, EXPORT_NAMES)}")
    family = recipe.model.family
    if family and family not in FAMILY_NAMES:
        raise UsageError(f"model.family: unknown family {family!r}. {suggestion(family, FAMILY_NAMES)}")
