"""What the real trainers save with the printed commands, for targets of several families, is fit for SGLang."""

import json

import pytest

from tracemill.model.drafter import read_drafter
from tracemill.trainers import commands
from tracemill.trainers.exports import EXPORTS
from tracemill.trainers.vocabulary import DraftVocabulary

pytestmark = [pytest.mark.slow, pytest.mark.lengthy]

TINY = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
TINY |= {"vocab_size": 50, "num_hidden_layers": 12, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
STRETCHED = {"rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **STRETCHED}
MULTIMODAL = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
TARGETS = {
    "llama": TINY | {"max_position_embeddings": 4096, "rope_parameters": LLAMA3},
    "qwen3": TINY,
    "qwen3_moe": TINY,
    "qwen3_5": {"text_config": TINY | {"rope_parameters": MULTIMODAL}},
    "deepseek_v3": TINY | {"max_position_embeddings": 4096, "rope_parameters": YARN},
    "glm4_moe": TINY,
    "gpt_oss": TINY,
    "minimax_m2": TINY,
}


def printed(model, drafter):
    unused = dict.fromkeys(("commit", "tensors", "layers"))
    sizes = {"tp_size": 1, "pp_size": 1, "longest_row": 64, "draft_vocab_size": 3, "splits": {"train": 1}}
    training = commands.Training(
        model=str(model), family="generic", trust_remote_code=False, folder=".", drafter=drafter, **unused, **sizes
    )
    return commands.speculators(training)[-1]


def test_sglang_can_be_given_what_the_printed_commands_save(trainers, tmp_path):
    EXPORTS["speculators"].close(tmp_path, DraftVocabulary("", 50, [1, 7, 49]))
    targets = {
        name: [more | {"model_type": name}, printed(tmp_path / name, "eagle3")] for name, more in TARGETS.items()
    }
    targets["dspark"] = [TINY | {"model_type": "qwen3"}, printed(tmp_path / "dspark", "dspark")]
    trainers.script("save.py", json.dumps(targets), commands.SPECFORGE_OUTCOME.export)

    def read(checkpoint, target):
        return read_drafter(tmp_path / checkpoint, json.loads((tmp_path / target / "config.json").read_text()))

    assert read(commands.SPECFORGE_OUTCOME.checkpoint, "llama").algorithm == "EAGLE3"
    assert read("dspark-drafter", "dspark").algorithm == "DSPARK"
    for name in TARGETS:
        (tmp_path / f"{name}-served").mkdir()
        (tmp_path / f"{name}-served/config.json").write_bytes(read(f"{name}-drafter", name).files["config.json"])
    assert trainers.script("rotate.py", *TARGETS) == pytest.approx(dict.fromkeys(TARGETS, 0), abs=0.01)
