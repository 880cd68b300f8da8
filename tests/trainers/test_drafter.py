"""From prompts to a trained drafter: real SGLang, the exported files, and speculators' trainer, all on the CPU."""

import itertools
import json
from pathlib import Path

import pytest

from tests.e2e.conftest import SMOL
from tests.support.project import Project
from tracemill import pull

pytestmark = [pytest.mark.slow, pytest.mark.lengthy, pytest.mark.timeout(1800)]

ASKS = ("What is {}?", "Describe {} briefly.", "Why is {} useful?", "Explain {} to a child.", "Give a fact about {}.")
THINGS = (
    "a river, a bicycle, an apple, a library, a computer, the moon, a piano, a bridge, a map, a clock, a wood, a dog, "
    "a camera, a school, the sun, a boat, a garden, a telephone, a mountain, a hospital, a train, a book, an ocean, a "
    "bee, a battery, a museum, a horse, a window, a farm, a cloud, a guitar, a bank"
)
FOR_A_CPU = "--draft-attn-impl sdpa --loss-implementation eager --hidden-states-dtype float32 --num-workers 0"
SCHEDULE = "--epochs 4 --lr 1e-3 --optimizer adamw --total-seq-len 256 --on-missing raise"


def test_a_drafter_learns_to_predict_the_validation_split(trainers, prepare, tmp_path):
    project = Project(tmp_path, SMOL).prompts(
        [ask.format(thing) for ask, thing in itertools.product(ASKS, THINGS.split(", "))]
    )
    project.set(
        server={"launch": {"device": "cpu"}},
        sampling={"temperature": 0, "max_new_tokens": 48},
        validate={"max_truncated": 1, "checks": {"truncated": "keep"}},
        output={"exports": ["speculators"], "validation_share": 0.15, "draft_vocab_size": 1000},
    ).run()
    pulled = pull(project.recipe.uri, tmp_path / "traces", "speculators")
    extraction = json.loads(pulled.server[pulled.server.index("--speculative-config") + 1])
    layers = extraction["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
    training = [*prepare(pulled.script), *FOR_A_CPU.split(), *SCHEDULE.split()]
    output = trainers(Path(__file__).with_name("train.py"), json.dumps(layers), *training)

    epochs = json.loads(output.splitlines()[-1])
    losses, accuracies = ([epoch[name] for epoch in epochs] for name in ("loss_epoch", "full_acc_0_epoch"))
    print(f"\nRows: {project.manifest.splits}\nepoch  validation loss  next-token accuracy")
    for number, (loss, accuracy) in enumerate(zip(losses, accuracies, strict=True)):
        print(f"{number:5}  {loss:15.2f}  {accuracy:19.1%}")
    assert losses[-1] < losses[1] < losses[0] and accuracies[-1] > accuracies[0] + 0.1
