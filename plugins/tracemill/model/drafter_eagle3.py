"""EAGLE-3 as SGLang 1.0.1 reads it. Its loader silently skips unknown weights, and leaves missing ones unset."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from tracemill.model.drafter_weights import Config, Tensor, Unservable, Weights

_LLAMA = "LlamaForCausalLMEagle3"
_DEEPSEEK = "Eagle3DeepseekV2ForCausalLM"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# The targets whose code in SGLang is DeepSeek's, which reads layer ids in its own way.
_LIKE_DEEPSEEK = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite", "glm_moe_dsa")
_OLD_NAMES = {
    "midlayer": "layers.0",
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
}
_AGAIN = "Train it again with the command that `tracemill pull` prints."

Shapes = dict[str, tuple[int, ...]]


class Served(NamedTuple):
    config: Config
    flags: dict[str, Any]


class _EagleSettings(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool = True
    norm_before_fc: bool | None = None


class _Settings(msgspec.Struct):
    """What decides a Llama drafter's weights."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int
    draft_vocab_size: int | None  # None takes the target's head
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    target_hidden_size: int | None = None
    num_aux_hidden_states: int | None = None
    eagle_config: _EagleSettings | None = None
    norm_before_fc: bool = False
    fc_norm: bool | None = None
    use_aux_norm: bool = False
    bias: bool = False
    attention_bias: bool = False


def for_sglang(config: Config, target: Config) -> Served:
    if "num_hidden_layers" not in target:
        raise Unservable("SGLang has no EAGLE-3 for a model without num_hidden_layers. Use another kind of drafter.")
    if config.get("norm_before_residual"):
        raise Unservable(
            "It was trained with norm_before_residual, which SGLang lacks. Train it again with "
            "--no-norm-before-residual, as in the command that `tracemill pull` prints."
        )
    if "speculators_model_type" in config:
        return _from_speculators(config, target)
    named = config.get(_LAYER_IDS)
    if named and not _eagle_settings(config).eagle_aux_hidden_state_layer_ids and named != _default_layers(target):
        raise Unservable(
            f"Its config.json has {_LAYER_IDS} at the top, and SGLang would take other layers than those. Move them "
            "into eagle_config. If they are numbered as for vLLM, take one off each."
        )
    architecture = config["architectures"][0]
    if architecture not in (_LLAMA, _DEEPSEEK):  # other servers have other names for Llama's
        if config.get("model_type") != "llama":
            raise Unservable(f"It is a {architecture}, and SGLang's EAGLE-3 has Llama's or DeepSeek's layer. {_AGAIN}")
        config = config | {"architectures": [_LLAMA]}
    return Served(config, _window_flags(config))


def _from_speculators(config: Config, target: Config) -> Served:
    layer = config.get("transformer_layer_config")
    if not isinstance(layer, dict):
        raise Unservable("Its config.json has no transformer_layer_config. Name a checkpoint as speculators saved it.")
    if layer.get("model_type") != "llama":
        raise Unservable(
            f"Its layer is of the kind {layer.get('model_type')}, and SGLang's is Llama's, which drops weights such as "
            "q_norm and k_norm. Train it again with --draft-arch llama."
        )
    if layer.get("num_hidden_layers") != 1:
        raise Unservable(
            f"It has {layer.get('num_hidden_layers')} layers, and SGLang builds those after the first in another way "
            "than speculators. Train it again with --num-layers 1."
        )
    if config.get("embed_requires_grad"):
        raise Unservable(
            "It has trained its own embedding, and SGLang would use the target's. "
            "Train it again without --embed-requires-grad."
        )
    served = {k: v for k, v in layer.items() if k not in ("layer_types", "sliding_window", "use_sliding_window")}
    kept = ("draft_vocab_size", "target_hidden_size", "norm_before_fc", "fc_norm", "norm_output", "dtype")
    served |= {name: config[name] for name in kept if config.get(name) is not None}
    served |= {"architectures": [_LLAMA], "tie_word_embeddings": False}
    trained = _typed(config.get(_LAYER_IDS), list[int] | None) or _default_layers(target)
    served["eagle_config"] = {_LAYER_IDS: _layer_ids(trained, target)}
    return Served(served, _window_flags(layer))


def _window_flags(layer: Config) -> dict[str, int]:
    """SGLang reads no window from a config. A trainer's counts the token itself, and SGLang's only those before it."""
    kinds, window = layer.get("layer_types"), _typed(layer.get("sliding_window"), int | None)
    slides = "sliding_attention" in kinds if kinds else layer.get("use_sliding_window")
    return {"speculative_draft_window_size": window - 1} if slides and window else {}


def _default_layers(target: Config) -> list[int]:
    """Of speculators and of SGLang alike."""
    layers = target["num_hidden_layers"]
    return [2, layers // 2, layers - 3]


def _layer_ids(inputs: list[int], target: Config) -> list[int]:
    """The ids that make SGLang give the drafter the inputs of these layers, which is how speculators counts."""
    for ids in ([layer - 1 for layer in inputs], inputs):
        if _inputs_taken(ids, target) == inputs:
            return ids
    raise Unservable(f"SGLang can't give it the layers {inputs} of this model. {_AGAIN}")


def _inputs_taken(ids: list[int], target: Config) -> list[int]:
    """The layers whose inputs SGLang takes for these ids. As a rule, an id names the layer before."""
    if target.get("model_type") in _LIKE_DEEPSEEK and ids[0] != 1:
        return ids
    if target.get("model_type") == "gpt_oss" and max(ids) == target["num_hidden_layers"]:
        return ids
    return [layer + 1 for layer in ids]


def check(config: Config, weights: Weights, target: Config) -> None:
    """Refuse a drafter unless SGLang, given this config, would compute what its trainer did."""
    if ids := _eagle_settings(config).eagle_aux_hidden_state_layer_ids:
        _check_layers(_inputs_taken(ids, target), target)
    if config["architectures"][0] != _LLAMA:
        return
    settings = _typed(config, _Settings)
    if config.get("tie_word_embeddings"):
        raise Unservable(
            "SGLang would take the embedding for its head. Set tie_word_embeddings to false in config.json."
        )
    tensors = {_as_loaded(name): tensor for name, tensor in weights.tensors.items()}
    _check_vocabulary(settings, tensors.pop("d2t", None), tensors.pop("t2d", None))
    if not (weights.quantized or config.get("quantization_config")):  # each method has names and shapes of its own
        _check_weights(settings, tensors)


def _check_layers(inputs: list[int], target: Config) -> None:
    layers = target["num_hidden_layers"]
    last = layers if target.get("model_type") == "gpt_oss" else layers - 1
    if inputs != sorted(set(inputs)) or inputs[0] < 0 or inputs[-1] > last:
        raise Unservable(
            f"It reads the inputs of the target's layers {inputs}, and SGLang gives only those of 0 to {last}, in "
            f"rising order. If it was made for this model, train it again with other layers."
        )


def _as_loaded(name: str) -> str:
    for old, new in _OLD_NAMES.items():
        name = name.replace(old, new)
    return name.removeprefix("model.")


def _check_vocabulary(settings: _Settings, d2t: Tensor | None, t2d: Tensor | None) -> None:
    size, whole = settings.draft_vocab_size or settings.vocab_size, settings.vocab_size
    if d2t is None:
        if size != whole:
            raise Unservable(f"It predicts {size} of the {whole} tokens, and has no d2t to say which. {_AGAIN}")
        return
    if d2t.shape != (size,):
        raise Unservable(f"Its d2t has the shape {list(d2t.shape)}, and it predicts {size} tokens. {_AGAIN}")
    ids = d2t.integers() + np.arange(size)
    if ids.min() < 0 or ids.max() >= whole or len(np.unique(ids)) != size:
        raise Unservable(f"Its d2t does not lead to {size} different ids below {whole}. {_AGAIN}")
    if t2d and (t2d.shape != (whole,) or not np.array_equal(np.flatnonzero(t2d.integers()), np.sort(ids))):
        raise Unservable(f"Its d2t, by which it is served, names other tokens than its t2d. {_AGAIN}")


def _check_weights(settings: _Settings, tensors: dict[str, Tensor]) -> None:
    needed = _shapes(settings)
    unused = {"embed_tokens.weight", *(f"layers.{n}.input_layernorm.weight" for n in range(settings.num_hidden_layers))}
    unused |= {name for name in tensors if name.endswith("rotary_emb.inv_freq")}
    if dropped := sorted(tensors.keys() - needed.keys() - unused):
        raise Unservable(f"SGLang would silently drop its weights {', '.join(dropped)}. {_AGAIN}")
    if missing := sorted(needed.keys() - tensors.keys()):
        raise Unservable(f"It lacks the weights {', '.join(missing)}, which SGLang would leave unset. {_AGAIN}")
    for name, shape in needed.items():
        if tensors[name].shape != shape:
            raise Unservable(
                f"Its {name} has the shape {list(tensors[name].shape)}, and its config.json asks for {list(shape)}. "
                "Use the config.json that was saved with these weights."
            )


def _shapes(settings: _Settings) -> Shapes:
    """The weights that SGLang's drafter computes with."""
    eagle = settings.eagle_config or _EagleSettings()
    hidden = settings.hidden_size
    given = settings.target_hidden_size or hidden
    states = settings.num_aux_hidden_states or len(eagle.eagle_aux_hidden_state_layer_ids or ()) or 3
    shapes: Shapes = {"norm.weight": (hidden,)}
    if eagle.use_aux_hidden_state:
        shapes["fc.weight"] = (hidden, states * given)
    if settings.bias:
        shapes["fc.bias"] = (hidden,)
    if settings.norm_before_fc if eagle.norm_before_fc is None else eagle.norm_before_fc:
        shapes["input_norm.weight"] = (states * given,)
    if settings.fc_norm or settings.use_aux_norm:
        shapes |= {f"fc_norm.{n}.weight": (given,) for n in range(states)}
    if settings.draft_vocab_size:
        shapes["lm_head.weight"] = (settings.draft_vocab_size, hidden)
    if given != hidden:  # otherwise it gets the target's
        shapes["embed_tokens.weight"] = (settings.vocab_size, hidden)
    for number in range(settings.num_hidden_layers):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in _layer_shapes(settings, number).items()}
    return shapes


def _layer_shapes(settings: _Settings, number: int) -> Shapes:
    hidden, inner, heads = settings.hidden_size, settings.intermediate_size, settings.num_attention_heads
    head = settings.head_dim or hidden // heads
    keys = (settings.num_key_value_heads or heads) * head
    attended = 2 * hidden if number == 0 else hidden  # the first layer is given the token's embedding too
    shapes: Shapes = {
        "hidden_norm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (heads * head, attended),
        "self_attn.k_proj.weight": (keys, attended),
        "self_attn.v_proj.weight": (keys, attended),
        "self_attn.o_proj.weight": (hidden, heads * head),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    if number == 0:
        shapes["input_layernorm.weight"] = (hidden,)
    if settings.bias or settings.attention_bias:
        shapes["self_attn.o_proj.bias"] = (hidden,)
    return shapes


def _eagle_settings(config: Config) -> _EagleSettings:
    settings: _EagleSettings = _typed(config.get("eagle_config") or {}, _EagleSettings)
    return settings


def _typed(value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise Unservable(f"SGLang can't read its config.json: {error}. Correct that, or export it again.") from None
