"""Checkpoints as trainers save them, read for SGLang. tests/trainers has those that the real trainers save."""

import json
import os
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tracemill.errors import UsageError
from tracemill.model.drafter import read_drafter
from tracemill.model.drafter_weights import read_weights

# `weights("midlayer")` as a state dict, in bfloat16, with a parameter, and with a d2t that is a part of its storage.
SAVED_BY_TORCH = Path(__file__).parents[1] / "data/eagle3-torch.bin"
SIZES = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 20,
}
TARGET = SIZES | {"model_type": "llama", "num_hidden_layers": 12, "max_position_embeddings": 4096}
LAYER = TARGET | {"num_hidden_layers": 1}
SPECULATORS = {
    "architectures": ["Eagle3DraftModel"],
    "auto_map": {"": "config.Eagle3SpeculatorConfig"},
    "speculators_model_type": "eagle3",
    "draft_vocab_size": 4,
    "target_hidden_size": None,
    "norm_before_residual": False,
    "norm_output": True,
    "eagle_aux_hidden_state_layer_ids": [2, 6, 9],
    "transformer_layer_config": LAYER | {"layer_types": ["sliding_attention"], "sliding_window": 2048},
}
SGLANG = LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 4}
IDS = np.array([0, 3, 4, 19])
IN_A_LAYER = {
    "hidden_norm": (8,),
    "input_layernorm": (8,),
    "post_attention_layernorm": (8,),
    "self_attn.q_proj": (8, 16),
    "self_attn.k_proj": (4, 16),
    "self_attn.v_proj": (4, 16),
    "self_attn.o_proj": (8, 8),
    "mlp.gate_proj": (12, 8),
    "mlp.up_proj": (12, 8),
    "mlp.down_proj": (8, 12),
}


def weights(layer="layers.0"):
    shapes = {"fc": (8, 24), "norm": (8,), "lm_head": (4, 8), "embed_tokens": (20, 8)}
    shapes |= {f"{layer}.{name}": shape for name, shape in IN_A_LAYER.items()}
    tensors = {f"{name}.weight": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return tensors | {"d2t": IDS - np.arange(4), "t2d": np.isin(np.arange(20), IDS)}


def save(folder, config, tensors=None):
    """A tensor of None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = weights() if tensors is None else tensors
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")
    return folder


def with_layer(**changes):
    return SPECULATORS | {"transformer_layer_config": LAYER | changes}


def with_ids(ids):
    return SGLANG | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": ids}}


def test_speculators_checkpoint_gets_sglangs_config_and_keeps_its_weights(tmp_path):
    save(tmp_path, SPECULATORS)
    for name in ("optimizer_state_dict.pt", "config.py", "val_metrics.json"):
        (tmp_path / name).write_text("{}")
    drafter = read_drafter(tmp_path, {"text_config": TARGET})

    assert (drafter.algorithm, drafter.kv_layers) == ("EAGLE3", 1)
    assert drafter.flags == {"speculative_draft_window_size": 2047}
    assert drafter.files.keys() == {"config.json", "model.safetensors"}
    assert drafter.files["model.safetensors"] == tmp_path / "model.safetensors"
    expected = with_ids([1, 5, 8]) | {"norm_output": True, "tie_word_embeddings": False}
    assert json.loads(drafter.files["config.json"]) == drafter.config == expected


@pytest.mark.parametrize(("is_used", "flags"), [(True, {"speculative_draft_window_size": 1023}), (False, {})])
def test_a_window_in_sglangs_format_becomes_a_flag_too(tmp_path, is_used, flags):
    save(tmp_path, SGLANG | {"sliding_window": 1024, "use_sliding_window": is_used})
    assert read_drafter(tmp_path, TARGET).flags == flags


def test_a_layer_with_full_attention_needs_no_window(tmp_path):
    save(tmp_path, with_layer(layer_types=["full_attention"], sliding_window=2048))
    assert read_drafter(tmp_path, TARGET).flags == {}


@pytest.mark.parametrize(
    ("model_type", "trained", "served"),
    [
        ("qwen3", None, [1, 5, 8]),
        ("qwen3", [3, 6, 11], [2, 5, 10]),
        ("kimi_k2", [2, 6, 9], [1, 5, 8]),
        ("kimi_k2", [3, 6, 9], [3, 6, 9]),
        ("gpt_oss", [4, 8, 12], [3, 7, 11]),
    ],
)
def test_layer_ids_are_written_as_the_targets_code_in_sglang_reads_them(tmp_path, model_type, trained, served):
    save(tmp_path, SPECULATORS | {"eagle_aux_hidden_state_layer_ids": trained})
    config = read_drafter(tmp_path, TARGET | {"model_type": model_type}).config
    assert config["eagle_config"] == {"eagle_aux_hidden_state_layer_ids": served}


SECOND = {name: value for name, value in weights("layers.1").items() if name.startswith("layers.1")}
SECOND |= {f"layers.1.self_attn.{name}_proj.weight": np.zeros((n, 8)) for name, n in (("q", 8), ("k", 4), ("v", 4))}


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        (SGLANG, weights("midlayer") | {"embed_tokens.weight": None}),
        (with_ids([1, 5, 10]), {f"model.{name}": value for name, value in weights().items()}),
        (SGLANG | {"draft_vocab_size": None}, weights() | dict.fromkeys(("d2t", "t2d", "lm_head.weight"))),
        (SGLANG | {"num_hidden_layers": 2}, weights() | SECOND),
        (SGLANG | {"eagle_aux_hidden_state_layer_ids": [2, 6, 9]}, weights()),
        (SGLANG | {"quantization_config": {"quant_method": "fp8"}}, weights() | {"fc.weight_scale": np.ones(1)}),
    ],
)
def test_a_checkpoint_in_sglangs_format_is_served_as_it_is(tmp_path, config, tensors):
    drafter = read_drafter(save(tmp_path, config, tensors), TARGET)
    assert (drafter.algorithm, drafter.flags, drafter.kv_layers) == ("EAGLE3", {}, config["num_hidden_layers"])
    assert drafter.files == {name: tmp_path / name for name in ("config.json", "model.safetensors")}


def test_a_checkpoint_of_eagles_authors_gets_sglangs_architecture_and_the_targets_context(tmp_path):
    config = SGLANG | {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "pytorch_model.bin").write_bytes(SAVED_BY_TORCH.read_bytes())
    (tmp_path / "training_args.bin").write_bytes(b"PK")
    drafter = read_drafter(tmp_path, TARGET)
    assert drafter.algorithm == "EAGLE3" and json.loads(drafter.files["config.json"]) == SGLANG
    assert drafter.files.keys() == {"config.json", "pytorch_model.bin"}


def test_a_file_of_torch_is_read_and_checked_as_safetensors_are(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(SAVED_BY_TORCH.read_bytes())
    tensors, expected = read_weights(tmp_path).tensors, weights("midlayer")
    assert {name: each.shape for name, each in tensors.items()} == {name: each.shape for name, each in expected.items()}
    assert all(np.array_equal(tensors[name].integers(), expected[name]) for name in ("d2t", "t2d"))
    (tmp_path / "config.json").write_text(json.dumps(SGLANG | {"intermediate_size": 16}))
    with pytest.raises(UsageError, match=r"has the shape \[12, 8\], and its config.json asks for \[16, 8\]"):
        read_drafter(tmp_path, TARGET)


def test_nothing_that_a_file_of_torch_names_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "config.json").write_text(json.dumps(SGLANG))
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"fc.weight": Trap()}))
    with pytest.raises(UsageError, match="is no plain state dict"):
        read_drafter(tmp_path, TARGET)
    assert not (tmp_path / "sprung").exists()


def test_a_damaged_file_of_torch_is_served_or_refused_in_words(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SGLANG))
    whole, random = SAVED_BY_TORCH.read_bytes(), np.random.default_rng(0)
    for at in random.integers(len(whole), size=300):
        (tmp_path / "pytorch_model.bin").write_bytes(whole[:at] + random.bytes(2) + whole[at + 2 :])
        with suppress(UsageError):
            read_drafter(tmp_path, TARGET)
        (tmp_path / "pytorch_model.bin").write_bytes(whole[:at])
        with pytest.raises(UsageError, match="is cut short"):
            read_drafter(tmp_path, TARGET)


@pytest.mark.parametrize(
    ("architecture", "more", "algorithm", "layers"),
    [
        ("Qwen3ForCausalLM", {"hidden_size": 4}, "STANDALONE", 12),
        ("LlamaForCausalLMEagle", {"num_hidden_layers": 1}, "EAGLE", 1),
        ("DeepseekV3ForCausalLMNextN", {"num_nextn_predict_layers": 1}, "EAGLE", 1),
        ("Gemma4AssistantForCausalLM", {"hidden_size": 4, "backbone_hidden_size": 8}, "EAGLE", 12),
        ("Eagle3DeepseekV2ForCausalLM", {"model_type": "kimi_k2", "num_hidden_layers": 1}, "EAGLE3", 1),
        ("DFlashDraftModel", {"num_hidden_layers": 5}, "DFLASH", 5),
        ("Qwen3DSparkModel", {"num_hidden_layers": 5}, "DSPARK", 5),
    ],
)
def test_other_kinds_pass_through(tmp_path, architecture, more, algorithm, layers):
    save(tmp_path, TARGET | {"architectures": [architecture]} | more, {"any": np.ones(1)})
    (tmp_path / "tokenizer.json").write_text("{}")
    drafter = read_drafter(tmp_path, TARGET)
    assert (drafter.algorithm, drafter.kv_layers) == (algorithm, layers)
    assert drafter.files == {path.name: path for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("config", "changes", "said"),
    [
        (SPECULATORS | {"norm_before_residual": True}, {}, "--no-norm-before-residual"),
        (SGLANG | {"norm_before_residual": True}, {}, "--no-norm-before-residual"),
        (SPECULATORS | {"embed_requires_grad": True}, {}, "without --embed-requires-grad"),
        (SPECULATORS | {"speculators_model_type": "peagle"}, {}, "type peagle, which SGLang can't load"),
        (SPECULATORS | {"speculators_model_type": "dspark"}, {}, "the whole vocabulary"),
        (SPECULATORS | {"eagle_aux_hidden_state_layer_ids": [2, 6, 12]}, {}, "only those of 0 to 11"),
        (SPECULATORS | {"eagle_aux_hidden_state_layer_ids": [6, 2, 9]}, {}, "in rising order"),
        (SPECULATORS | {"eagle_aux_hidden_state_layer_ids": "2"}, {}, "can't read its config.json"),
        (SPECULATORS | {"norm_before_fc": True}, {}, "lacks the weights input_norm.weight"),
        (with_layer(model_type="qwen3"), {}, "--draft-arch llama"),
        (with_layer(num_hidden_layers=2), SECOND, "--num-layers 1"),
        (with_layer(hidden_size=16), {}, "hidden_size is 16, and this model's is 8"),
        (with_layer(vocab_size=21), {}, "vocab_size is 21, and this model's is 20"),
        (with_ids([1, 5, 11]), {}, "only those of 0 to 11"),
        (with_ids([1, 5]), {}, r"fc.weight has the shape \[8, 24\], and its config.json asks for \[8, 16\]"),
        (SGLANG | {"eagle_aux_hidden_state_layer_ids": [3, 6, 9]}, {}, "Move them into eagle_config"),
        (SGLANG | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}, {}, "Llama's or DeepSeek's layer"),
        (SGLANG | {"tie_word_embeddings": True}, {}, "Set tie_word_embeddings to false"),
        (SGLANG | {"intermediate_size": None}, {}, "can't read its config.json.*intermediate_size"),
        (SGLANG, {"layers.0.self_attn.q_norm.weight": np.ones(4)}, "drop its weights layers.0.self_attn.q_norm"),
        (SGLANG, {"layers.0.self_attn.q_proj.bias": np.ones(8)}, "drop its weights layers.0.self_attn.q_proj.bias"),
        (SGLANG, SECOND, "drop its weights layers.1"),
        (SGLANG, {"lm_head.weight": None}, "lacks the weights lm_head.weight"),
        (SGLANG, {"d2t": None}, "has no d2t"),
        (SGLANG, {"d2t": np.zeros(5, int)}, r"d2t has the shape \[5\]"),
        (SGLANG, {"d2t": np.zeros(4)}, "not as integers"),
        (SGLANG, {"d2t": IDS}, "4 different ids below 20"),
        (SGLANG, {"d2t": np.zeros(4, int), "t2d": np.ones(20, bool)}, "other tokens than its t2d"),
        (LAYER | {"architectures": ["LlamaForCausalLM"]}, {}, r'\["LlamaForCausalLMEagle"\]'),
        (TARGET | {"architectures": ["Qwen3ForCausalLM"], "vocab_size": 9}, {"fc.weight": None}, "vocab_size is 9"),
        (TARGET | {"architectures": ["BertModel"]}, {}, "BertModel is no kind of drafter"),
        (TARGET, {}, "has no architectures"),
        ([], {}, "config.json is not a JSON object"),
    ],
)
def test_what_sglang_would_load_wrongly_is_refused(tmp_path, config, changes, said):
    with pytest.raises(UsageError, match=f"The drafter {tmp_path} can't be served. .*{said}"):
        read_drafter(save(tmp_path, config, weights() | changes), TARGET)


@pytest.mark.parametrize(
    ("target", "said"),
    [
        (TARGET | {"model_type": "deepseek_v3"}, r"can't give it the layers \[1, 6, 9\]"),
        ({"model_type": "gpt2", "n_layer": 12}, "no EAGLE-3 for a model without num_hidden_layers"),
    ],
)
def test_layers_that_sglang_cannot_give_for_a_target_are_refused(tmp_path, target, said):
    save(tmp_path, SPECULATORS | {"eagle_aux_hidden_state_layer_ids": [1, 6, 9]})
    with pytest.raises(UsageError, match=said):
        read_drafter(tmp_path, target)


@pytest.mark.parametrize("keep", [0, 20, -1])
def test_weights_that_are_cut_short_are_refused(tmp_path, keep):
    file = save(tmp_path, SGLANG) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(UsageError, match=r"model\.safetensors is cut short"):
        read_drafter(tmp_path, TARGET)


def test_every_shard_that_the_index_names_has_to_be_there(tmp_path):
    tensors = weights()
    shards = dict.fromkeys(tensors, "model.safetensors") | {"fc.weight": "model-2.safetensors"}
    save(tmp_path, SPECULATORS, tensors | {"fc.weight": None})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(UsageError, match=r"lacks model-2\.safetensors"):
        read_drafter(tmp_path, TARGET)
    save_file({"fc.weight": tensors["fc.weight"]}, tmp_path / "model-2.safetensors")
    assert read_drafter(tmp_path, TARGET).files.keys() == {path.name for path in tmp_path.iterdir()}


def test_a_folder_of_checkpoints_gives_its_best_or_asks_for_one(tmp_path):
    for epoch in ("9", "10"):
        save(tmp_path / epoch, SPECULATORS)
    with pytest.raises(UsageError, match=f"Name one of them, such as {tmp_path}/10"):
        read_drafter(tmp_path, TARGET)
    (tmp_path / "checkpoint_best").symlink_to("9")
    assert read_drafter(tmp_path, TARGET).files["model.safetensors"] == tmp_path / "9/model.safetensors"


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ([], "no such folder"),
        (["notes.txt"], "has no config.json"),
        (["run-step9/training_state.pt"], "specforge export --to sglang"),
        (["config.json", "optimizer_state_dict.pt"], r"no \*.safetensors"),
    ],
)
def test_a_folder_without_a_drafter_says_what_to_name(tmp_path, files, said):
    for name in files:
        (tmp_path / "it" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "it" / name).write_text("{}")
    with pytest.raises(UsageError, match=said):
        read_drafter(tmp_path / "it", TARGET)
