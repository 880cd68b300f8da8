"""Runs beside TRL: train a tiny random model on an `sft` export, and print the batches' rows and the losses as JSON."""

import json
import sys

from datasets import load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
settings = SFTConfig(
    "checkpoints",
    max_length=None,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    per_device_train_batch_size=2,
    learning_rate=0.01,
    logging_strategy="epoch",
    save_strategy="no",
    report_to="none",
)
trainer = SFTTrainer(
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)),
    settings,
    train_dataset=load_dataset("json", data_files=sys.argv[2], split="train"),
    processing_class=tokenizer,
)
rows = []
for batch in trainer.get_train_dataloader():
    for ids, labels, present in zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True):
        assert (labels == ids)[labels != -100].all() and (labels[~present] == -100).all()
        rows.append([ids[present].tolist(), (labels[present] != -100).int().tolist()])
trainer.train()
print(json.dumps({"rows": rows, "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]}))
