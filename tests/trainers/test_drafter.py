"""From prompts to a served drafter: real SGLang, the exported files and speculators' trainer, all on the CPU."""

import itertools
import json
import subprocess

import pytest

from tests.e2e.conftest import SMOL
from tests.support.project import TRACEMILL, Project
from tracemill import pull

pytestmark = [pytest.mark.slow, pytest.mark.lengthy, pytest.mark.timeout(1800)]

ASKS = ("What is {}?", "Describe {} briefly.", "Why is {} useful?", "Explain {} to a child.", "Give a fact about {}.")
THINGS = (
    "a river, a bicycle, an apple, a library, a computer, the moon, a piano, a bridge, a map, a clock, a wood, a dog, "
    "a camera, a school, the sun, a boat, a garden, a telephone, a mountain, a hospital, a train, a book, an ocean, a "
    "bee, a battery, a museum, a horse, a window, a farm, a cloud, a guitar, a bank"
)


def evaluate(recipe, drafter):
    command = [TRACEMILL, "evaluate", recipe, "--drafter", drafter]
    return json.loads(subprocess.check_output([*command, "--seconds", "0", "--json"]))


def first_accepted(rounds):
    return 1 - rounds[0] / sum(rounds)


def test_sglang_accepts_as_many_drafts_as_the_trainers_own_model_gets_right(trainers, tmp_path):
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
    epochs = trainers.train(pulled, "--epochs 4 --lr 1e-3 --total-seq-len 256")

    losses, accuracies = ([epoch[name] for epoch in epochs] for name in ("loss_epoch", "full_acc_0_epoch"))
    print(f"\nRows: {project.manifest.splits}\nepoch  validation loss  next-token accuracy")
    for number, (loss, accuracy) in enumerate(zip(losses, accuracies, strict=True)):
        print(f"{number:5}  {loss:15.2f}  {accuracy:19.1%}")
    assert losses[-1] < losses[1] < losses[0] and accuracies[-1] > accuracies[0] + 0.1

    # The replies are greedy, so the server gives the validation split's tokens again.
    checkpoint = tmp_path / pulled.checkpoint
    expected = trainers.script("expect.py", checkpoint, tmp_path / "traces/validation/rows.jsonl")
    evaluation = evaluate(project.path, checkpoint)
    served = evaluation["by_position"][0]["accepted"]["value"]
    right, wrong = first_accepted(expected["right"]), first_accepted(expected["next_layers"])
    print(f"First drafts accepted: {served:.1%} served, {right:.1%} expected, {wrong:.1%} with the next layers")
    print(f"Served: {evaluation['overall']}\nExpected rounds, by their accepted drafts: {expected}")
    assert evaluation["overall"]["replies"] == project.manifest.splits["validation"]
    assert served == pytest.approx(right, abs=0.05)
