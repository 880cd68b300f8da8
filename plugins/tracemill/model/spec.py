"""Everything a run needs to know about its model, worked out once and frozen with the settings."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tracemill.digest import digest
from tracemill.errors import UsageError
from tracemill.model import files
from tracemill.model.drafting import DrafterSpec, describe_drafter
from tracemill.model.families import Family, Keyed, Pins, Signature
from tracemill.model.markers import Pair, find_wrapper
from tracemill.model.switch import ABOUT_THINKING, Switch
from tracemill.model.template import QUESTION, Template, Unrenderable
from tracemill.model.thinking import work_out_thinking
from tracemill.model.tokenizer import decode, encode, load_tokenizer, self_check
from tracemill.model.weight_files import WeightFile, local_weights
from tracemill.recipe import Recipe
from tracemill.recipe.schema import Model

# Server flags that change which tokens come out. Stored keys are made with the first list, so it can't grow.
_KEYED_FLAGS = (
    *("dtype", "quantization", "kv_cache_dtype", "torchao_config", "modelopt_quant"),
    *("json_model_override_args", "enable_fp32_lm_head"),
)
OUTPUT_FLAGS = (*_KEYED_FLAGS, "enable_watermark")
NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


class Mode(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fields of a ModelSpec that a source's own sampling, or a source's or a row's template arguments, change."""

    template_kwargs: dict[str, Any]
    markers: Pair | None
    sampling: dict[str, Any]
    must_think: bool
    silenced: Pair | None
    wrapper: Pair
    switch: Switch | None


class ModelSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    commit: str | None
    tokenizer_path: str
    tokenizer_commit: str | None
    # Content hashes by part: weights, config, tokenizer, template, flags.
    parts: dict[str, str | None]
    weights: list[WeightFile]
    model_type: str
    family: str
    trust_remote_code: bool
    template: str | None  # None: only the server can render this model's prompts
    own_template: bool  # the recipe's, not the model's
    template_kwargs: dict[str, Any]
    date: str | None  # what the template is told that today is, if it asks
    markers: Pair | None  # None: no reasoning is expected
    stop_ids: list[int]
    vocab_size: int
    context: int | None
    sampling: dict[str, Any]
    must_think: bool = True  # else a thought is split off if there is one, and not missed if there is none
    silenced: Pair | None = None  # the markers of a model whose thinking is off
    wrapper: Pair = ("", "")  # around the answer
    switch: Switch | None = None  # that thinking depends on
    tensors: Pair | None = None  # the names of the embedding and the output head
    layers: int | None = None
    modes: dict[str, Mode] = {}  # by the label of a source that has its own, or by a `mode_name`
    defaults: dict[str, Keyed] = {}  # its family's, by the name under which the data set pins them
    stored_dtype: str | None = None  # of the weights
    stored_quantization: str | None = None  # of the weights
    first_traits: dict[str, Any] = {}  # of the server that the data set began with, such as its dtype
    cookbook: bool = False  # False for a data set that began before launches chose their kernels and sizes
    drafter: DrafterSpec | None = None  # that a launched server speculates with. It is no part of the identity.

    def of(self, name: str) -> "ModelSpec":
        """This model in the mode of a source, or of a prompt."""
        return self.in_mode(self.modes[name]) if name in self.modes else self

    def in_mode(self, mode: Mode) -> "ModelSpec":
        return msgspec.structs.replace(self, **msgspec.structs.asdict(mode), modes={})

    @property
    def in_every_mode(self) -> list["ModelSpec"]:
        return [self, *map(self.of, self.modes)]

    @property
    def identity(self) -> str:
        return digest(sorted(self.parts.items()))

    @property
    def reasoning(self) -> str:
        """How the model reasons, in words for people."""
        if self.markers is None:
            return "thinking is off" if self.silenced and self.must_think else "no reasoning"
        wrapper = f", the answer in {' '.join(self.wrapper).strip()}" if any(self.wrapper) else ""
        reasoning = "reasoning" if self.must_think else "reasoning, if it writes any,"
        return f"{reasoning} in {' '.join(self.markers)}{wrapper}"


def mode_name(source: str, arguments: str) -> str:
    """Names the mode of those rows of a source that have these template arguments of their own, which are JSON."""
    return f"{source} with {arguments}" if arguments else source


def describe_model(
    recipe: Recipe,
    date: str,
    token: str | None = None,
    remote: Mapping[str, files.ModelFiles] = {},
    pins: Pins = lambda _: None,
) -> ModelSpec:
    """`remote`: the recipe's folders that are on the server's host, by path."""
    model, launch = recipe.model, recipe.server.launch
    found = remote.get(model.path) or files.resolve(model.path, model.revision, token)
    vocabulary = found
    if model.tokenizer:
        vocabulary = remote.get(model.tokenizer) or files.resolve(model.tokenizer, None, token)
    config = files.read_json(found.folder / "config.json")
    if not config:
        raise UsageError(f"{model.path} has no config.json. model.path must be a Hub id or a model's folder.")
    weights = _served_weights(recipe, found, remote)

    model_type = str(config.get("model_type", ""))
    template = _template(model, vocabulary.folder)
    signature = Signature(model.family, model_type, template)
    family = signature.families()[0]
    keyed = pins(signature) or signature.defaults()
    trust = _trusts_code(model, family)
    tokenizer = load_tokenizer(vocabulary.folder, trust)
    self_check(tokenizer, vocabulary.folder)

    text_config = {**config, **(config.get("text_config") or {})}
    defaults = files.read_json(found.folder / "generation_config.json")
    stop_ids = _stop_ids(tokenizer, keyed, text_config, defaults)
    day = date if "strftime_now" in (template or "") else None
    jinja = _usable(Template(tokenizer, template, day), model) if template else None
    mode_under = partial(
        work_out_mode,
        family=family,
        keyed=keyed,
        template=jinja,
        tokenizer=tokenizer,
        stop_ids=stop_ids,
        sampling=defaults,
    )
    usual = mode_under(recipe)
    modes = {}
    for source in recipe.sources:
        if not source.template_kwargs and not source.sampling:
            continue
        try:
            modes[source.label] = mode_under(recipe.as_seen_by(source))
        except UsageError as error:
            raise UsageError(f"Source {source.label} has its own template_kwargs, and with them: {error}") from None
    flags = [(name, launch.args[name]) for name in _KEYED_FLAGS if launch and name in launch.args]
    return ModelSpec(
        path=model.path,
        commit=found.commit,
        tokenizer_path=model.tokenizer or model.path,
        tokenizer_commit=vocabulary.commit,
        parts={
            "weights": digest([(file.size, file.hash) for file in weights], model.weights_id),
            "config": digest(files.config_digest(config), stop_ids),
            "tokenizer": files.tokenizer_digest(vocabulary.folder),
            "template": template and digest(template),
            "flags": digest(flags),
        },
        weights=weights,
        model_type=model_type,
        family=family.name,
        trust_remote_code=trust,
        template=template,
        own_template=model.chat_template is not None,
        date=day,
        stop_ids=stop_ids,
        vocab_size=text_config.get("vocab_size") or len(tokenizer),
        context=text_config.get("max_position_embeddings"),
        tensors=files.embedding_and_head(found.folder),
        layers=text_config.get("num_hidden_layers"),
        modes={label: mode for label, mode in modes.items() if mode != usual},
        defaults={signature.pin_name: keyed},
        stored_dtype=text_config.get("dtype") or text_config.get("torch_dtype"),
        stored_quantization=(text_config.get("quantization_config") or {}).get("quant_method"),
        drafter=describe_drafter(launch.drafter, config, token) if launch and launch.drafter else None,
        **msgspec.structs.asdict(usual),
    )


def work_out_mode(
    recipe: Recipe,
    *,
    family: Family,
    keyed: Keyed,
    template: Template | None,
    tokenizer: Any,
    stop_ids: list[int],
    sampling: dict[str, Any],
) -> Mode:
    """`sampling` has the values that count where neither the recipe nor the family gives one."""
    thinking = work_out_thinking(
        recipe.model, family, keyed.switch, template, is_token=lambda text: len(encode(tokenizer, text)) == 1
    )
    markers = thinking.markers if thinking.on else None
    silenced = None if thinking.on else thinking.markers
    familys = keyed.sampling_when_off if silenced and keyed.sampling_when_off else keyed.sampling
    stops = [decode(tokenizer, [id_]) for id_ in stop_ids]
    return Mode(
        template_kwargs=thinking.arguments,
        markers=markers,
        sampling=_sampling(recipe.sampling.model_dump(), familys, sampling),
        must_think=thinking.certain,
        silenced=silenced,
        wrapper=find_wrapper(template, thinking.arguments, markers, stops) if template else ("", ""),
        # A recipe that demands thoughts may ask for them in its own prompts.
        switch=None if recipe.model.reasoning else thinking.switch,
    )


def _served_weights(
    recipe: Recipe, found: files.ModelFiles, remote: Mapping[str, files.ModelFiles]
) -> list[WeightFile]:
    """The weights that the server loads, which `server.launch.model_path` may take from another folder."""
    launch = recipe.server.launch
    if not (launch and launch.model_path):
        return found.weights
    if recipe.model.weights_id:  # only some workers may see that folder, and all must give the same identity
        return []
    there = remote.get(launch.model_path)
    weights = there.weights if there else local_weights(Path(launch.model_path))
    if not weights:
        raise UsageError(
            f"server.launch.model_path ({launch.model_path}) holds no weights as seen from this host. Correct "
            "it, or, if only the GPU hosts have them, give them a label in model.weights_id."
        )
    return weights


def _template(model: Model, folder: Path) -> str | None:
    path = Path(model.chat_template or folder / "chat_template.jinja")
    if model.chat_template or path.exists():
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UsageError(f"Cannot read the chat template {path}: {error}. Check model.chat_template.") from None
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = files.read_json(folder / name).get("chat_template")
        if isinstance(template, list):
            template = next((item["template"] for item in template if item["name"] == "default"), None)
        if template:
            return str(template)
    return None


def _usable(template: Template, model: Model) -> Template:
    """Fail now on a template that can't show a lone question. Thinking's arguments are judged later, and better."""
    others = {name: value for name, value in model.template_kwargs.items() if not ABOUT_THINKING.search(name)}
    try:
        if QUESTION not in template.text([{"role": "user", "content": QUESTION}], (), others):
            raise Unrenderable("the chat template leaves the user's text out")
    except Unrenderable as error:
        raise UsageError(f"A simple prompt can't be rendered: {error}. Check the model's template.") from None
    return template


def _trusts_code(model: Model, family: Family) -> bool:
    """A stranger's repository must not get its code run merely by claiming a family in its config."""
    if model.trust_remote_code is not None:
        return model.trust_remote_code
    return family.remote_code_from is not None and all(
        files.is_local(path) or path.startswith(f"{family.remote_code_from}/")
        for path in (model.path, model.tokenizer or model.path)
    )


def _stop_ids(tokenizer: Any, keyed: Keyed, *configs: dict[str, Any]) -> list[int]:
    ids = {tokenizer.eos_token_id}
    for config in configs:
        eos = config.get("eos_token_id")
        ids.update(eos if isinstance(eos, list) else [eos])
    for text in keyed.stop_tokens:
        encoded = encode(tokenizer, text)
        if len(encoded) == 1:
            ids.add(encoded[0])
    return sorted(ids - {None})


def _sampling(*layers: dict[str, Any]) -> dict[str, Any]:
    """Every sampling value, since the server's own defaults ignore the model's generation_config.json."""
    values = {}
    for name, neutral in NEUTRAL_SAMPLING.items():
        value = next(layer[name] for layer in (*layers, NEUTRAL_SAMPLING) if layer.get(name) is not None)
        values[name] = type(neutral)(value)  # 1 and 1.0 must give the same key
    return {**values, "top_k": values["top_k"] or -1}  # transformers writes "no limit" as 0


def is_greedy(sampling: Mapping[str, Any]) -> bool:
    return bool(sampling["temperature"] == 0 or sampling["top_k"] == 1)


def has_penalties(sampling: Mapping[str, Any]) -> bool:
    return any(sampling[name] != neutral for name, neutral in NEUTRAL_SAMPLING.items() if name.endswith("_penalty"))
