"""How often a built-in grader's score is wrong or absent, on public replies.

Usage: python -m benchmarks.graders FOLDER [SET ...]

FOLDER has a clone of each set's repository, as OWNER/NAME. Scores are kept there until the graders' source changes.
The replies whose score counts as wrong are written to FOLDER/wrong.jsonl.
"""

import json
import sys
import threading
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.labelled_replies import TUNED_ON, UNSEEN, Labelled, sample
from tracemill.digest import digest
from tracemill.quality import grading
from tracemill.quality.grading.marks import marks_in
from tracemill.quality.runner import Runner
from tracemill.quality.user_functions import Candidate
from tracemill.recipe import Source

SETS = TUNED_ON | UNSEEN
_COLUMNS = ("Replies", "No score", "No score and no mark", "Differ from the label", "Wrong")
# Model-labelled: the ids of replies that are "right", give "another answer" or "no answer", or are "cut off".
_CORRECTIONS = Path(__file__).with_name("corrected_labels.json")
_RIGHT_SCORE = {"right": 1, "another answer": 0, "no answer": None}
_VERDICT_OF_LABEL = {True: "right", False: "another answer", None: "no answer"}


def main(folder: Path, names: list[str]) -> None:
    for name in names:
        if name not in SETS:
            sys.exit(f"There is no set {name}. Choose from: {', '.join(SETS)}.")
        repository = SETS[name].repository
        if not (folder / repository).is_dir():
            sys.exit(f"{name} is missing. Run: git clone https://github.com/{repository} {folder / repository}")
    corrected = {row: verdict for verdict, rows in json.loads(_CORRECTIONS.read_text()).items() for row in rows}
    totals: dict[str, Counter[str]] = {"All tuned on": Counter(), "All unseen": Counter()}
    print(f"| Set | {' | '.join(_COLUMNS)} |\n|---|{'--:|' * len(_COLUMNS)}")
    with closing(Runner()) as runner, (folder / "wrong.jsonl").open("w") as wrong:
        for name in names:
            rows = sample(SETS[name], folder / SETS[name].repository)
            counts: Counter[str] = Counter()
            for row, score in zip(rows, _scores(rows, runner, folder), strict=True):
                verdict = corrected.get(row.id, _VERDICT_OF_LABEL[row.label])
                columns = _columns_of(row, score, verdict)
                counts.update(columns)
                if "Wrong" in columns:
                    print(json.dumps({"set": name, "id": row.id, "score": score, **row._asdict()}), file=wrong)
            _print_row(name, counts)
            totals["All unseen" if name in UNSEEN else "All tuned on"] += counts
    for name, counts in totals.items():
        _print_row(name, counts)


def _scores(rows: list[Labelled], runner: Runner, folder: Path) -> list[float | None]:
    kept = folder / f"scores-{digest(grading.rules(), [row[:-1] for row in rows])}.json"
    if not kept.exists():
        kept.write_text(json.dumps([_score(row, runner) for row in rows]))
    return list(json.loads(kept.read_text()))


def _score(row: Labelled, runner: Runner) -> float | None:
    stop = threading.Event()
    grader = grading.load_grader(Source(path="x", grade=row.grade, reference_column="x"), runner, stop)
    assert grader
    candidate = Candidate(
        messages=[{"role": "user", "content": row.prompt}],
        reasoning="",
        content=row.content,
        tool_calls=[],
        prompt_ids=[],
        output_ids=[],
        reference=row.reference,
    )
    score: float | None = grader.call(candidate, stop)
    return score


def _columns_of(row: Labelled, score: float | None, verdict: str) -> list[str]:
    """The columns in which a reply counts."""
    columns = ["Replies"]
    if score is None:
        columns.append("No score")
        if not marks_in(row.content):
            columns.append("No score and no mark")
        return columns
    if score != row.label:
        columns.append("Differ from the label")
    if verdict != "cut off" and score != _RIGHT_SCORE[verdict]:  # a run grades no reply that was cut off
        columns.append("Wrong")
    return columns


def _print_row(name: str, counts: Counter[str]) -> None:
    if counts:
        print(f"| {name} | {' | '.join(f'{counts[column]:,}' for column in _COLUMNS)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:] or list(SETS))
