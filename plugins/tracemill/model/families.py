"""Model families, as data: what can't be read off a model's own files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tracemill.digest import digest
from tracemill.errors import UsageError, suggestion
from tracemill.model.markers import HARMONY, THINK, Pair


@dataclass(frozen=True)
class Keyed:
    """Defaults that go into generation keys. A data set keeps those that it began with."""

    switch: str | None = None  # sent to the template, whether it needs it or not
    sampling: dict[str, Any] = field(default_factory=dict)
    stop_tokens: tuple[str, ...] = ()
    sampling_when_off: dict[str, Any] = field(default_factory=dict)  # in place of each value in `sampling`


@dataclass(frozen=True)
class Family:
    name: str
    # Detection: the config's model_type is one of these (any, if none) and the template holds these texts.
    model_types: tuple[str, ...] = ()
    template_has: tuple[str, ...] = ()
    # None takes the defaults of the next row that matches. Before you change a row's, note the old ones in
    # dataset/migrations/state.py.
    keyed: Keyed | None = None
    markers: Pair | None = None  # it thinks in these, even where its template doesn't show that
    never_thinks: bool = False  # though its tokenizer has the markers
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    call_opener: str | None = None  # begins a reply's tool calls
    call_item: str | None = None  # begins each call, where that differs
    call_id: str | None = None  # how the model writes a call's id
    call_closes_thought: bool = False
    string_arguments: bool = False  # where the template takes either, a call's arguments stay the model's own text
    remote_code_from: str | None = None  # the Hub account whose model code this family needs
    tensors: Pair | None = None  # the embedding and the output head, where trainers would not guess their names
    any_parser: bool = False  # a recipe may name other parsers than this row's

    @property
    def binding(self) -> bool:
        """Whether other parsers than this row's are refused."""
        return self.keyed is not None and not self.any_parser


def _sampling(temperature: float, top_p: float, top_k: int = -1) -> dict[str, Any]:
    return {"temperature": temperature, "top_p": top_p, "top_k": top_k}


_KIMI: dict[str, Any] = {
    "markers": THINK,
    "reasoning_parser": "kimi_k2",
    "tool_parser": "kimi_k2",
    "call_opener": "<|tool_calls_section_begin|>",
    "call_item": "<|tool_call_begin|>",
    "call_id": "functions.{name}:{number}",
    "call_closes_thought": True,
    "string_arguments": True,
    "remote_code_from": "moonshotai",
}
_TAGGED: dict[str, Any] = {"call_opener": "<tool_call>", "call_closes_thought": True}
_GLM: dict[str, Any] = {"markers": THINK, "reasoning_parser": "glm45", **_TAGGED}
_DEEPSEEK: dict[str, Any] = {"markers": THINK, "string_arguments": True}
_DEEPSEEK_CALLS: dict[str, Any] = {"call_opener": "<｜tool▁calls▁begin｜>", "call_item": "<｜tool▁call▁begin｜>"}
_KIMI_STOPS, _DEEPSEEK_STOPS = ("<|im_end|>",), ("<｜end▁of▁sentence｜>",)
_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")
_GLM_KEYED = Keyed("enable_thinking", {}, ("<|user|>", "<|observation|>", "<|endoftext|>"))
_QWEN_OFF = _sampling(0.7, 0.8, 20)
_QWEN3, _QWEN3_VL = ("qwen3", "qwen3_moe", "qwen3_next"), ("qwen3_vl", "qwen3_vl_moe")

# The first match wins, so a row comes before any that it refines.
FAMILIES = (
    Family(
        "kimi-k2.5",
        ("kimi_k25",),
        keyed=Keyed("thinking", _sampling(1.0, 0.95), _KIMI_STOPS, sampling_when_off=_sampling(0.6, 0.95)),
        tensors=("language_model.model.embed_tokens.weight", "language_model.lm_head.weight"),
        **_KIMI,
    ),
    Family("kimi-k2-thinking", ("kimi_k2",), ("<think>",), Keyed(None, {"temperature": 1.0}, _KIMI_STOPS), **_KIMI),
    Family(
        "deepseek-v4.1",
        template_has=("<｜DSML｜ calls>",),
        keyed=Keyed(stop_tokens=_DEEPSEEK_STOPS),
        any_parser=True,
        markers=THINK,
        reasoning_parser="deepseek-v41",
        tool_parser="deepseekv41",
        call_opener="<｜DSML｜ calls>",
        call_item="<｜DSML｜ invoke",
        tensors=("embed.weight", "head.weight"),
    ),
    Family(
        "deepseek-v4",
        ("deepseek_v4",),
        keyed=Keyed("thinking", _sampling(1.0, 1.0), _DEEPSEEK_STOPS),
        reasoning_parser="deepseek-v4",
        tool_parser="deepseekv4",
        call_opener="<｜DSML｜tool_calls>",
        call_item="<｜DSML｜invoke",
        remote_code_from="deepseek-ai",
        tensors=("embed.weight", "head.weight"),
        **_DEEPSEEK,
    ),
    Family(
        "deepseek-v3.2",
        ("deepseek_v32",),
        keyed=Keyed("thinking", _sampling(1.0, 0.95), _DEEPSEEK_STOPS),
        reasoning_parser="deepseek-v3",
        tool_parser="deepseekv32",
        call_opener="<｜DSML｜function_calls>",
        call_item="<｜DSML｜invoke",
        **_DEEPSEEK,
    ),
    Family(
        "deepseek-v3.1",
        ("deepseek_v3",),
        ("not thinking",),
        Keyed("thinking", {}, _DEEPSEEK_STOPS),
        reasoning_parser="deepseek-v3",
        tool_parser="deepseekv31",
        **_DEEPSEEK,
        **_DEEPSEEK_CALLS,
    ),
    # The distilled models keep their base's model_type, so only the template tells.
    Family(
        "deepseek-r1",
        template_has=("<｜Assistant｜>", "</think>"),
        keyed=Keyed(None, _sampling(0.6, 0.95), _DEEPSEEK_STOPS),
        reasoning_parser="deepseek-r1",
        tool_parser="deepseekv3",
        **_DEEPSEEK,
        **_DEEPSEEK_CALLS,
    ),
    Family(
        "qwen3.5",
        ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"),
        keyed=Keyed("enable_thinking", _sampling(1.0, 0.95, 20), _QWEN_STOPS, sampling_when_off=_QWEN_OFF),
        markers=THINK,
        reasoning_parser="qwen3",
        tool_parser="qwen3_coder",
        **_TAGGED,
    ),
    Family(
        "qwen3",
        _QWEN3,
        ("</think>", "<|im_start|>"),
        Keyed("enable_thinking", _sampling(0.6, 0.95, 20), _QWEN_STOPS, sampling_when_off=_QWEN_OFF),
        reasoning_parser="qwen3",
        tool_parser="qwen",
        **_TAGGED,
    ),
    Family(
        "qwen3-coder",
        _QWEN3,
        ("<function=",),
        Keyed(stop_tokens=_QWEN_STOPS),
        never_thinks=True,
        tool_parser="qwen3_coder",
        **_TAGGED,
    ),
    Family(
        "qwen3-instruct",
        _QWEN3,
        ("<|im_start|>",),
        Keyed(stop_tokens=_QWEN_STOPS),
        never_thinks=True,
        tool_parser="qwen",
        **_TAGGED,
    ),
    Family("qwen3-vl-thinking", _QWEN3_VL, ("<think>",), reasoning_parser="qwen3", tool_parser="qwen", **_TAGGED),
    Family("qwen3-vl-instruct", _QWEN3_VL, never_thinks=True, tool_parser="qwen", **_TAGGED),
    Family("glm-4.7", ("glm4_moe", "glm4_moe_lite"), ("else '<think>'",), _GLM_KEYED, tool_parser="glm47", **_GLM),
    Family("glm-4.5", ("glm4_moe",), keyed=_GLM_KEYED, tool_parser="glm", **_GLM),
    Family("glm-5", template_has=("[gMASK]<sop>", "<tool_call>{function-name}<arg_key>"), tool_parser="glm47", **_GLM),
    Family(
        "gpt-oss",
        ("gpt_oss",),
        keyed=Keyed(None, _sampling(1.0, 1.0), ("<|return|>", "<|call|>")),
        markers=HARMONY,
        reasoning_parser="gpt-oss",
        tool_parser="gpt-oss",
    ),
    Family(
        "minimax-m2",
        ("minimax_m2",),
        keyed=Keyed(sampling=_sampling(1.0, 0.95, 40)),
        markers=THINK,
        reasoning_parser="minimax-append-think",
        tool_parser="minimax-m2",
        call_opener="<minimax:tool_call>",
        call_item="<invoke name=",
        remote_code_from="MiniMaxAI",
    ),
    Family(
        "minimax-m3",
        template_has=("<mm:think>",),
        reasoning_parser="minimax-m3",
        tool_parser="minimax-m3",
        call_opener="]<]minimax[>[<tool_call>",
        call_item="<invoke name=",
    ),
    Family(
        "nemotron-3",
        template_has=("truncate_history_thinking", "<function="),
        reasoning_parser="nemotron_3",
        tool_parser="qwen3_coder",
        call_opener="<tool_call>",
    ),
    Family("smollm3", ("smollm3",), reasoning_parser="qwen3", tool_parser="hermes", call_opener="<tool_call>"),
    Family(
        "gemma-4",
        template_has=("<|channel>", "<|turn>"),
        reasoning_parser="gemma4",
        tool_parser="gemma4",
        call_opener="<|tool_call>",
    ),
    Family(
        "mistral-reasoning",
        template_has=("[THINK]", "[TOOL_CALLS]", "[ARGS]"),
        reasoning_parser="mistral",
        tool_parser="mistral",
        call_opener="[TOOL_CALLS]",
    ),
    # Nothing in its files shows that it thinks.
    Family("phi-4-mini-reasoning", template_has=("Your name is Phi, an AI math expert",), markers=THINK),
    Family("generic", keyed=Keyed(), call_opener="<tool_call>"),
)


def named(name: str) -> Family:
    for family in FAMILIES:
        if family.name == name:
            return family
    raise UsageError(f"model.family: unknown family {name!r}. {suggestion(name, (f.name for f in FAMILIES))}")


@dataclass(frozen=True)
class Signature:
    """What a model's family is detected by."""

    family: str | None  # as the recipe names it
    model_type: str
    template: str | None

    @property
    def pin_name(self) -> str:
        """The name under which a data set pins this model's defaults."""
        return digest(self.family, self.model_type, self.template)

    def families(self) -> list[Family]:
        """The family that the recipe names, if it names one, and then all that match."""
        found = [named(self.family)] if self.family else []
        for family in FAMILIES:
            has_type = not family.model_types or self.model_type in family.model_types
            if has_type and all(text in (self.template or "") for text in family.template_has):
                found.append(family)
        return found

    def defaults(self) -> Keyed:
        """The defaults that a new data set gets."""
        return next(family.keyed for family in self.families() if family.keyed)


Pins = Callable[[Signature], Keyed | None]  # the defaults that a model began with in a data set, if it has run there
