"""The commands that train on an export."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracemill.model import families

Command = list[str]

DRAFTERS = ("eagle3", "peagle", "dflash", "dflash2", "dspark", "xpress", "mtp")  # that speculators trains
_SERVED = ("eagle3", "dspark")  # of those, the ones that SGLang 1.0.1 loads
# The families whose code in SGLang 1.0.1 gives no hidden states to these types of drafter.
_NOT_SERVED_WITH = {
    "deepseek-v4": ("eagle3",),
    "deepseek-v4.1": ("eagle3",),
    "glm-4.5": ("dspark",),
    "minimax-m2": ("dspark",),
    "nemotron-3": ("eagle3",),
    "smollm3": _SERVED,
}
HIDDEN_STATE_PORT = 8000  # where speculators looks for its server
# speculators takes its last rows for validation, and shuffles all that it prepares together. So we join the splits.
_JOIN = (
    "import sys, datasets as d; "
    "d.concatenate_datasets([d.load_from_disk(part) for part in sys.argv[2:]]).save_to_disk(sys.argv[1])"
)


@dataclass(frozen=True, kw_only=True)
class Training:
    """All that the commands need to know of the target model, of the rows, and of the drafter."""

    model: str  # a Hub id or a folder
    commit: str | None
    family: str
    trust_remote_code: bool
    tensors: Sequence[str] | None  # the names of the embedding and the output head, if the model's files tell them
    layers: int | None
    tp_size: int  # with which the model was served, so that it fits GPUs of that kind
    pp_size: int
    folder: str  # that has a copy of the export
    splits: Mapping[str, int]  # the rows in that copy
    longest_row: int
    draft_vocab_size: int
    drafter: str


@dataclass(frozen=True)
class Outcome:
    """What a trainer's commands leave in the folder where they run."""

    checkpoint: str
    export: str = ""  # the command that makes that checkpoint from the trainer's own state


SPECULATORS_OUTCOME = Outcome("output/checkpoints/checkpoint_best")
# The user's own config names the drafter's config, and may name another folder than output.
SPECFORGE_OUTCOME = Outcome(
    "output/drafter",
    "specforge export --to sglang --checkpoint output --draft-config DRAFT_CONFIG --output-dir output/drafter",
)


def why_not_served(training: Training) -> str:
    """Empty if SGLang can serve the drafter that the commands train."""
    if training.drafter not in _SERVED:
        return f"SGLang 1.0.1 can't load speculators' {training.drafter} drafters. It loads {' and '.join(_SERVED)}."
    if training.drafter in _NOT_SERVED_WITH.get(training.family, ()):
        return f"SGLang 1.0.1 can't serve a model of the family {training.family} with {training.drafter} drafters."
    return ""


def specforge(training: Training) -> list[Command]:
    overrides: dict[str, object] = {"model.target_model_path": training.model}
    if training.trust_remote_code:
        overrides["model.trust_remote_code"] = "true"
    tensors = training.tensors or families.named(training.family).tensors
    if tensors and tensors[0] != "model.embed_tokens.weight":  # the name that SpecForge assumes
        overrides["model.embedding_key"], overrides["model.lm_head_key"] = tensors
    overrides |= {
        "model.vocab_mapping_path": f"{training.folder}/vocab_mapping.pt",
        "data.train_data_path": "",
        "data.prompts_path": f"{training.folder}/train.jsonl",
        "data.max_length": training.longest_row,  # the default of 2048 cuts rows silently
    }
    return [["specforge", "train", "--config", "eagle3-online.yaml", *(f"{k}={v}" for k, v in overrides.items())]]


def speculators(training: Training) -> list[Command]:
    folder = training.folder
    prepared = f"{folder}-prepared"
    length = str(training.longest_row)

    def prepare(split: str, output: str) -> Command:
        command = ["speculators", "prepare-data", "--model", training.model, "--data", f"{folder}/{split}"]
        return [*command, "--output", output, "--seq-length", length, *_trust(training)]

    train = ["speculators", "train", "--speculator-type", training.drafter, "--verifier-name-or-path", training.model]
    train += ["--data-path", prepared, "--total-seq-len", length, *_trust(training)]
    if training.drafter == "eagle3":
        train.append("--no-norm-before-residual")  # SGLang lacks that option
    if training.drafter not in ("mtp", "dspark"):  # mtp predicts the whole vocabulary, and SGLang wants dspark to
        size = training.draft_vocab_size
        train += ["--draft-vocab-size", str(size)]
        train += ["--d2t-path", f"{folder}/d2t-{size}.npy", "--t2d-path", f"{folder}/t2d-{size}.npy"]
    if not training.splits.get("validation"):
        return [prepare("train", prepared), train]
    ratio = (training.splits["train"] + 0.5) / sum(training.splits.values())  # speculators rounds down
    return [
        prepare("train", f"{prepared}-train"),
        prepare("validation", f"{prepared}-validation"),
        ["python", "-c", _JOIN, prepared, f"{prepared}-train", f"{prepared}-validation"],
        [*train, "--train-data-ratio", f"{ratio:.10f}"],
    ]


def hidden_state_server(training: Training) -> Command:
    """vLLM, giving the layers that speculators takes by default, and the last. Empty if their number isn't known."""
    layers = training.layers
    if not layers:
        return []
    taken = [layers] if training.drafter == "mtp" else [2, layers // 2, layers - 3, layers]
    extraction = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": taken}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": f"{training.folder}-hidden-states"},
    }
    command = ["vllm", "serve", training.model]
    if training.commit and not training.model.startswith(("/", "~")):
        command += ["--revision", training.commit]
    command += ["--host", "127.0.0.1", "--port", str(HIDDEN_STATE_PORT), "--no-enable-chunked-prefill"]
    command += ["--tensor-parallel-size", str(training.tp_size)]
    if training.pp_size > 1:
        command += ["--pipeline-parallel-size", str(training.pp_size)]
    command += ["--max-model-len", str(training.longest_row + 1)]
    command += ["--speculative-config", json.dumps(extraction), "--kv-transfer-config", json.dumps(transfer)]
    return command + _trust(training)


def _trust(training: Training) -> list[str]:
    return ["--trust-remote-code"] if training.trust_remote_code else []
