import random

from tests.support.project import last_user_turn
from tracemill.dataset.storage.tables import prompts_of

TRAIN = (
    "A train leaves the northern station at noon and another follows an hour later, travelling half as fast again. "
    "How long does the second train need to catch the first, if the first makes 60 miles an hour"
)
RULES = " ".join(random.Random(0).choices(TRAIN.replace("60", "many").split(), k=150))
SAME = [f"{TRAIN}.", f"  {TRAIN.upper()} ?!", f"Please: {TRAIN}", f"{TRAIN}? Show your work."]
SAME += [TRAIN.replace("station", "staiton"), TRAIN.replace("travelling", "traveling")]
OTHER = [
    TRAIN.replace(a, b)
    for a, b in [("60", "50"), ("60", "6.0"), ("60", "-60"), ("half", "twice"), ("northern", "southern")]
]
OTHER += [
    TRAIN.replace("makes", "never makes"),
    "Compute n!",
    "Compute n",
    "Is a < b?",
    "Is a > b?",
    "求一个数的平方",
    "求一个数的立方",
]
OTHER += [
    f"{RULES} Describe {what}." for what in ("nitrate", "nitrite", "a cat", "a black cat", *"abcdefghijklmnopqrst")
]


def selected(project):
    run = project.planned()
    return [prompt.script.opening[-1].content for prompt in prompts_of(run.storage, run.folder.plan().selection)]


def test_near_duplicates_go_across_sources_and_distinct_problems_stay(project):
    project.prompts([TRAIN, *OTHER, "Hi"]).prompts([*SAME, "hi.", "求一个数的平方。", "New"], "b.jsonl")
    project.set(sources=[{"path": "set.jsonl"}, {"path": "b.jsonl"}])
    assert len(selected(project)) == len(OTHER) + len(SAME) + 5
    assert selected(project.set(dedupe="near")) == [TRAIN, *OTHER, "Hi", "New"]


def test_the_twin_that_is_paid_for_stays(project, server):
    project.prompts([SAME[-1]]).run()
    server.stop()
    project.prompts([TRAIN, SAME[-1]]).set(dedupe="near", sources=[{"path": "set.jsonl", "id_column": "prompt"}]).run()
    assert list(map(last_user_turn, project.rows())) == [SAME[-1]] and project.manifest.counts.duplicate == 1
