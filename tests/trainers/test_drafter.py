"""From prompts to a served drafter: real SGLang, the exported files and speculators' trainer, all on the CPU."""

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


def counted(rounds_by_source):
    """The rounds of each source, and those of all sources whose first draft is accepted."""
    first = sum(accepted > 0 for rounds in rounds_by_source.values() for accepted in rounds)
    return {source: len(rounds) for source, rounds in rounds_by_source.items()}, first


def counted_by_the_server(evaluation):
    first = round(evaluation["by_position"][0]["accepted"]["value"] * evaluation["overall"]["steps"])
    return {source: figures["steps"] for source, figures in evaluation["by_source"].items()}, first


def first_accepted(counts):
    rounds, first = counts
    return first / sum(rounds.values())


def distance(counts, others):
    (rounds, first), (other_rounds, other_first) = counts, others
    return sum(abs(rounds[source] - other_rounds[source]) for source in rounds) + abs(first - other_first)


def test_sglang_accepts_as_many_drafts_as_the_trainers_own_model_gets_right(trainers, tmp_path):
    project = Project(tmp_path, SMOL)
    files = {f"{ask.split()[0]}.jsonl": [ask.format(thing) for thing in THINGS.split(", ")] for ask in ASKS}
    for file, prompts in files.items():
        project.prompts(prompts, file)
    project.set(
        sources=[{"path": file} for file in files],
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
    assert evaluation["overall"]["replies"] == project.manifest.splits["validation"]
    served = counted_by_the_server(evaluation)
    right, wrong = counted(expected["right"]), counted(expected["next_layers"])
    for name, counts in (("SGLang", served), ("speculators", right), ("speculators, with the next layers", wrong)):
        print(f"{name}: {first_accepted(counts):.1%} of first drafts, {distance(counts, served)} counts off. {counts}")
    assert first_accepted(served) == pytest.approx(first_accepted(right), abs=0.05)
    # Neighbouring layers are so alike that wrong ids pass that check too. The counts tell them apart.
    assert 3 * distance(served, right) < distance(served, wrong)
