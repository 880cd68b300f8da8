"""A drafter's checkpoint as SGLang has to be given it: the algorithm, the flags and the files."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracemill.errors import UsageError
from tracemill.model import drafter_eagle3 as eagle3
from tracemill.model.drafter_weights import Config, Unservable, Weights, read_object, read_weights
from tracemill.model.weight_files import small_names

_CONFIG = "config.json"
_BEST = "checkpoint_best"  # speculators' link to the epoch with the lowest validation loss
# SGLang's algorithm for each of its drafters' architectures. The first match wins.
_ALGORITHMS = {
    "EAGLE3": r"Eagle3",
    "DSPARK": r"DSpark",
    "DFLASH": r"DFlash|^LiLiCorrDraftModel$|^MuseGlimmerAssistantModel$",
    "EAGLE": r"(Eagle|NextN|MTP|AssistantForCausalLM)$",
    "STANDALONE": r"(ForCausalLM|ForConditionalGeneration|LMHeadModel)$",
}


@dataclass(frozen=True, kw_only=True)
class Drafter:
    algorithm: str  # for SGLang's --speculative-algorithm
    flags: Mapping[str, Any]  # further flags of SGLang that this checkpoint needs
    files: Mapping[str, Path | bytes]  # the folder to serve, by file name
    config: Mapping[str, Any]  # the config.json among those files
    kv_layers: int  # each token of the KV pool takes room in this many more layers


def read_drafter(folder: Path, target_config: Mapping[str, Any]) -> Drafter:
    """Refuses what SGLang would load wrongly, or not at all. `target_config` is the target's config.json."""
    try:
        return _read(_checkpoint(folder).resolve(), _flat(target_config))
    except (Unservable, OSError) as error:
        raise UsageError(f"The drafter {folder} can't be served. {error}") from None


def _checkpoint(folder: Path) -> Path:
    if not folder.is_dir():
        raise Unservable("There is no such folder. Name the folder that has the drafter's config.json and weights.")
    if (folder / _CONFIG).exists():
        return folder
    if (folder / _BEST).is_dir():
        return folder / _BEST
    if any(folder.glob("training_state.pt")) or any(folder.glob("*/training_state.pt")):
        raise Unservable("It is SpecForge's training state. Run `specforge export --to sglang` on it first.")
    if found := [path.parent for path in folder.glob(f"*/{_CONFIG}")]:
        last = max(found, key=lambda path: (len(path.name), path.name))
        raise Unservable(f"It is a folder of checkpoints. Name one of them, such as {last}.")
    raise Unservable(f"It has no {_CONFIG}. Name the folder that has the drafter's {_CONFIG} and weights.")


def _read(folder: Path, target: Config) -> Drafter:
    stored = read_object(folder / _CONFIG)
    weights = read_weights(folder)
    algorithm = _algorithm(stored, weights)
    config = stored
    flags: Config = {}
    if algorithm == "EAGLE3":
        config, flags = eagle3.for_sglang(stored, target)
    flat = _flat(config)
    _check_sizes(flat, target, algorithm)
    if algorithm == "EAGLE3":
        eagle3.check(config, weights, target)
    elif algorithm == "DSPARK" and "transformer_layer_config" in stored:
        _check_speculators_dspark(flat)
    config = _with_context(config, target)

    names = small_names(path.name for path in folder.iterdir() if path.is_file())
    if "speculators_model_type" in stored:  # the rest is the trainer's code and state
        names = [name for name in names if name == _CONFIG or name.endswith(".index.json")]
    files: dict[str, Path | bytes] = {name: folder / name for name in names}
    files |= {path.name: path for path in weights.files}
    if config != stored:
        files[_CONFIG] = json.dumps(config, indent=2).encode()
    return Drafter(algorithm=algorithm, flags=flags, files=files, config=config, kv_layers=_kv_layers(flat, algorithm))


def _flat(config: Mapping[str, Any]) -> Config:
    """With the settings of the language model, which some configs hold apart, at the top."""
    parts = (config.get(name) for name in ("text_config", "llm_config", "transformer_layer_config"))
    return {**config, **next((part for part in parts if isinstance(part, dict)), {})}


def _algorithm(config: Config, weights: Weights) -> str:
    if kind := config.get("speculators_model_type"):
        if kind not in ("eagle3", "dspark"):
            raise Unservable(
                f"It is of speculators' type {kind}, which SGLang can't load. Train one of the type eagle3."
            )
        return str(kind).upper()
    match config.get("architectures"):
        case [str(architecture), *_]:
            pass
        case _:
            raise Unservable(f"Its {_CONFIG} has no architectures. Name a checkpoint as its trainer exported it.")
    algorithm = next((name for name, pattern in _ALGORITHMS.items() if re.search(pattern, architecture)), None)
    if algorithm is None:
        raise Unservable(
            f"{architecture} is no kind of drafter that tracemill knows. If your SGLang loads it, give SGLang's own "
            "speculative flags in server.launch.args."
        )
    # The authors of EAGLE publish their drafters under the architecture of a whole model.
    if algorithm == "STANDALONE" and "draft_vocab_size" in config:
        return "EAGLE3"
    if algorithm == "STANDALONE" and ("fc.weight" in weights.tensors or config.get("num_hidden_layers") == 1):
        raise Unservable(
            f"It looks like an EAGLE drafter, and SGLang would load it as a whole {architecture}. If it is one, set "
            f'architectures to ["{architecture}Eagle"] in its {_CONFIG}.'
        )
    return algorithm


def _check_sizes(config: Config, target: Config, algorithm: str) -> None:
    sizes = {}
    if algorithm in ("EAGLE3", "STANDALONE"):
        sizes["vocab_size"] = config.get("vocab_size")
    if algorithm != "STANDALONE":  # the others read the target's hidden states
        names = ("target_hidden_size", "backbone_hidden_size", "hidden_size")
        sizes["hidden_size"] = next((config[name] for name in names if config.get(name)), None)
    for name, size in sizes.items():
        if name in target and size != target[name]:
            raise Unservable(
                f"It is for a model whose {name} is {size}, and this model's is {target[name]}. "
                "Use a drafter that was made for this model."
            )


def _check_speculators_dspark(config: Config) -> None:
    """SGLang converts this type itself, but not in all its shapes."""
    if config.get("draft_vocab_size") != config.get("vocab_size") or config.get("model_type") != "qwen3":
        raise Unservable(
            "SGLang loads speculators' dspark only with qwen3 layers and the whole vocabulary. "
            "Train it without --draft-arch, --draft-vocab-size, --d2t-path and --t2d-path."
        )


def _with_context(config: Config, target: Config) -> Config:
    """SGLang won't start with a drafter whose context is shorter than the target's, as many published ones' is."""
    own, needed = config.get("max_position_embeddings"), target.get("max_position_embeddings")
    if isinstance(own, int) and isinstance(needed, int) and own < needed:
        return config | {"max_position_embeddings": needed}
    return config


def _kv_layers(config: Config, algorithm: str) -> int:
    if algorithm == "EAGLE" and config.get("num_nextn_predict_layers"):  # its other settings are the target's
        return int(config["num_nextn_predict_layers"])
    return int(config.get("num_hidden_layers") or config.get("n_layer") or 1)
