"""How much memory a model takes, from its config and the sizes of its files."""

from dataclasses import dataclass
from typing import Any

from tracemill.model.weight_files import WeightFile

_FLOAT32 = ("float32", "float")


def bits_of(dtype: object) -> int:
    """SGLang's `auto` is 16 bits too, also for a model that is stored in 32."""
    return 32 if dtype in _FLOAT32 else 16


@dataclass(frozen=True)
class Footprint:
    stored_bytes: int  # 0: this host can't see the weights
    stored_type: str
    quantized_bits: int | None
    heads: int
    kv_heads: int
    cache_values: int  # how many numbers the KV cache holds for each token
    attention_bytes: int  # of the weights that each group of DP attention has a copy of
    drafter: "Footprint | None" = None
    cache_parts: int = 1  # over how many GPUs a token's KV cache can be split. More GPUs hold copies.

    @property
    def parameters(self) -> int:
        return self.stored_bytes * 8 // (self.quantized_bits or bits_of(self.stored_type))

    def weights(self, dtype: object, quantization: object) -> int:
        """The weights' bytes once loaded. With quantization it is a lower bound, as some layers stay as they are."""
        bits = self.quantized_bits or bits_of(dtype)
        if quantization and quantization != "unquant":
            bits = min(bits, _method_bits(str(quantization)))
        beside = self.drafter.weights(dtype, None) if self.drafter else 0
        return self.parameters * bits // 8 + beside

    def cache(self, dtype: object, tokens: int) -> int:
        beside = self.drafter.cache(dtype, tokens) if self.drafter else 0
        return self.cache_values * tokens * bits_of(dtype) // 8 + beside

    def drafter_token_bytes(self, tp: int) -> int:
        """What the drafter adds on each GPU to a token of the KV pool. Its own pool is as long as the model's."""
        if self.drafter is None:
            return 0
        return self.drafter.cache("auto", tokens=1) // min(tp, self.drafter.kv_heads or 1)

    def splits_over(self, gpus: int) -> bool:
        """Attention heads have to divide evenly. So do KV heads, unless each is copied to equally many GPUs."""
        return self.heads % gpus == 0 and (self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0)


def footprint(
    config: dict[str, Any], weights: list[WeightFile], *, index: dict[str, Any], quant_config: dict[str, Any]
) -> Footprint:
    """`index` is the model's model.safetensors.index.json, and `quant_config` its hf_quant_config.json."""
    config = config | (config.get("text_config") or config.get("llm_config") or {})
    # Some repositories hold the weights twice, and SGLang loads the files that the index names.
    indexed = set(index.get("weight_map", {}).values())
    loaded = [file for file in weights if file.name in indexed] or weights
    quantized = config.get("quantization_config") or quant_config

    heads = _count(config, "num_attention_heads", "n_head")
    kv_heads = _count(config, "num_key_value_heads") or heads
    hidden = _count(config, "hidden_size", "n_embd")
    layers = _count(config, "num_hidden_layers", "n_layer")
    head_width = _count(config, "v_head_dim", "head_dim") or hidden // (heads or 1)
    if latent := _count(config, "kv_lora_rank"):
        values_per_layer = latent + _count(config, "qk_rope_head_dim")
    else:
        values_per_layer = 2 * kv_heads * head_width

    def projection(rank: int) -> int:
        return rank * (hidden + heads * head_width) if rank else hidden * heads * head_width

    attention = projection(_count(config, "q_lora_rank")) + projection(_count(config, "o_lora_rank"))
    attention += hidden * values_per_layer + latent * heads * 2 * head_width
    return Footprint(
        stored_bytes=sum(file.size for file in loaded),
        stored_type=str(config.get("dtype") or config.get("torch_dtype") or "an unknown type"),
        quantized_bits=_method_bits(str(quantized.get("quant_method"))) if quantized else None,
        heads=heads,
        kv_heads=kv_heads,
        cache_values=values_per_layer * layers,
        attention_bytes=attention * layers * (1 if quantized.get("quant_method") == "fp8" else 2),
        cache_parts=1 if latent else kv_heads,
    )


def _method_bits(method: str) -> int:
    return 8 if "8" in method and "4" not in method else 4


def _count(config: dict[str, Any], *names: str) -> int:
    return next((config[name] for name in names if isinstance(config.get(name), int)), 0)
