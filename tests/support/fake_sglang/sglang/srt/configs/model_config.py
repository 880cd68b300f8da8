import json
from pathlib import Path
from types import SimpleNamespace


class ModelConfig:
    @staticmethod
    def from_server_args(args):
        config = json.loads(Path(args.model_path, "config.json").read_text())
        return SimpleNamespace(
            context_len=getattr(args, "context_length", config.get("max_position_embeddings", 2048)),
            attention_arch=SimpleNamespace(name="MHA"),
            get_num_kv_heads=lambda gpus: max(1, config.get("num_key_value_heads", 1) // gpus),
            head_dim=128,
            v_head_dim=128,
            num_attention_layers=config.get("num_hidden_layers", 1),
            hf_text_config=None,
            dtype=SimpleNamespace(itemsize=2),
        )
