"""Runs beside speculators: run a training command on the CPU, and print its validation figures as JSON.

transformers makes the hidden states, in place of vLLM, for the layers in the first argument. The trainer is
speculators' own. It assumes an accelerator, so it is told the device.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import load_from_disk
from safetensors.torch import save_file
from speculators.train import cli, trainer
from speculators.train.config import TrainConfig
from transformers import AutoModelForCausalLM

layers, config, figures = json.loads(sys.argv[1]), TrainConfig.resolve(sys.argv[4:]), []
given = config.flatten()


@torch.no_grad()
def store_hidden_states():
    target = AutoModelForCausalLM.from_pretrained(given["verifier_name_or_path"], dtype=torch.float32).model
    target.norm = torch.nn.Identity()  # vLLM gives the last layer's output as it is
    (folder := Path(given["data_path"], "hidden_states")).mkdir()
    for number, row in enumerate(load_from_disk(given["data_path"])):
        states = target(row["input_ids"][None], output_hidden_states=True).hidden_states
        tensors = {"hidden_states": torch.stack([states[n][0] for n in layers], 1), "token_ids": row["input_ids"]}
        save_file(tensors, folder / f"hs_{number}.safetensors")


class OnTheCpu(trainer.Trainer):
    def setup_trainer(self):
        self.local_rank = self.device_type = "cpu"
        super().setup_trainer()

    def run_training(self):
        assert self.model.target_layer_ids == layers[:-1], "the server would give other layers than the drafter's"
        self.val_epoch(0)  # untrained
        super().run_training()

    def val_epoch(self, epoch):
        figures.append(super().val_epoch(epoch) | {"steps": self.global_step})
        return figures[-1]


store_hidden_states()
cli.Trainer, torch.accelerator.synchronize = OnTheCpu, lambda *_: None
cli.main(config)
print(json.dumps(figures))
