"""Public sets of model replies with labels, read from clones of their repositories."""

import ast
import json
import random
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from tracemill.digest import digest

_LARGEST_FILE = 4 * 2**20  # bytes; the published figures were made without larger files
_SAMPLE = 1500
_TRUTHS = {"yes": "true", "true": "true", "no": "false", "false": "false"}


class Labelled(NamedTuple):
    grade: str
    prompt: str
    content: str
    reference: str
    label: bool | None  # whether the publisher takes the reply as right; None if the publisher found no answer

    @property
    def id(self) -> str:
        return digest(self.content, self.reference)[:10]


Rows = Iterator[Labelled]


class ReplySet(NamedTuple):
    repository: str  # on GitHub
    files: str  # a glob
    read: Callable[[Any, Path], Rows]  # takes a file's contents, and the clone


def sample(replies: ReplySet, clone: Path) -> list[Labelled]:
    """The same rows on every call."""
    paths = [path for path in sorted(clone.glob(replies.files)) if path.stat().st_size < _LARGEST_FILE]
    rows: list[Labelled] = []
    for path in paths:
        found = [row for row in replies.read(_load(path), clone) if isinstance(row.content, str)]
        rows += random.Random(path.name).sample(found, min(len(found), 2 * _SAMPLE // len(paths)))
    return random.Random(0).sample(rows, min(len(rows), _SAMPLE))


def _load(path: Path) -> Any:
    text = path.read_bytes()
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            text = archive.read(next(name for name in archive.namelist() if re.match(r"(?!__MACOSX).*json$", name)))
    try:
        return json.loads(text)
    except ValueError:
        return [json.loads(line) for line in text.splitlines() if line.strip()]


def _same(extracted: Any, reference: Any) -> bool | None:
    """A label for a set that has only the extracted answer."""
    if extracted in (None, ""):
        return None
    one, other = (re.sub(r"""[\s,$%'"\\]""", "", str(text)) for text in (extracted, reference))
    try:
        return float(one) == float(other)
    except ValueError:
        return _TRUTHS.get(one.lower(), one) == _TRUTHS.get(other.lower(), other)


def _with_options(question: str, options: list[str]) -> str:
    return "\n".join(
        [question, *(f"({letter}) {text}" for letter, text in zip(ascii_uppercase, options, strict=False))]
    )


def _zero_eval(grade: str) -> Callable[[Any, Path], Rows]:
    def read(rows: Any, _: Path) -> Rows:
        for row in rows:
            reference = str(row["answer"]).lstrip("# ")
            reply = row["output"][0]
            field = re.search(r'"answer": *(.*?)\s*\}?$', str(reply), re.M)
            label = _same(field and field[1], reference)
            if field and grade == "verbatim":
                label = field[1].replace("\\", "").strip("'\"") == reference.replace("\\", "").strip("'\"")
            yield Labelled(grade, row.get("question") or row["problem"], reply, reference, label)

    return read


def _qwen(rows: Any, _: Path) -> Rows:
    for row in rows:
        for reply, is_right in zip(row.get("code", []), row.get("score", []), strict=False):
            yield Labelled("math", row["question"], reply, row.get("solution") or row["answer"], is_right)


def _mmlu_pro(rows: Any, _: Path) -> Rows:
    for row in rows:
        if isinstance(row, dict):
            prompt = _with_options(row["question"], row["options"])
            reply = row.get("generated_text") or row.get("model_outputs", "")
            yield Labelled("choice", prompt, reply, row["answer"], _same(row.get("pred"), row["answer"]))


def _big_bench(file: Any, _: Path) -> Rows:
    for row in file.get("outputs", []):
        grade = "choice" if re.fullmatch(r"\([A-Z]\)", row["target"]) else "exact"
        question = row["input"].rpartition("\n\nQ: ")[2].partition("\nA: Let")[0]
        stated = row["prediction"].partition("the answer is")[2].strip().removesuffix(".")
        yield Labelled(grade, question, row["prediction"], row["target"], _same(stated, row["target"]))


def _theorem_qa(rows: Any, _: Path) -> Rows:
    for row in rows:
        reference = str(row["correct"][0])
        grade = "choice" if re.fullmatch(r"\([a-z]\)", reference) else "math"
        yield Labelled(grade, row["question"], row["solution"], reference, _same(row["pred"], reference))


def _gaokao(file: Any, _: Path) -> Rows:
    for row in file.get("example", []):
        letters = "".join(row["standard_answer"]).strip()
        if len(letters) == 1:
            label = _same("".join(row["model_answer"]), letters)
            yield Labelled("choice", row["question"], row["model_output"], letters, label)


def _mmmu_pro(rows: Any, _: Path) -> Rows:
    for row in rows:
        options = ast.literal_eval(row["options"]) if isinstance(row["options"], str) else row["options"]
        prompt = _with_options(row["question"], options) if "question" in row else ""
        yield Labelled("choice", prompt, row["response"], row["answer"], row["if_right"])


def _math_vision(rows: Any, clone: Path) -> Rows:
    questions = {question["id"]: question for question in _load(clone / "data/test.jsonl")}
    for row in rows:
        asked = questions[row["id"]]
        prompt = _with_options(asked["question"], [] if "".join(asked["options"]) == "ABCDE" else asked["options"])
        grade = "choice" if asked["options"] else "math"
        yield Labelled(grade, prompt, row["response"], asked["answer"], row["correct"])


def _emma(file: Any, _: Path) -> Rows:
    for row in file.values():
        if "true_false" in row:
            grade = "choice" if row["type"].lower() == "multiple choice" else "math"
            yield Labelled(grade, row["query"], row["response"], str(row["answer"]), row["true_false"])


def _finance(rows: Any, _: Path) -> Rows:
    for row in rows:
        prompt = "\n".join([*row.get("tables", []), row.get("context") or "", row["question"]])
        reply = row["output"][0] if isinstance(row["output"], list) else row["output"]
        yield Labelled("math", prompt, reply, str(row["ground_truth"]), bool(row["result"]["acc"]))


def _tat_qa(rows: Any, _: Path) -> Rows:
    for row in rows:
        if row["answer_type"] in ("arithmetic", "count"):
            prompt = "\n".join([row["text"], row["table"], row["question"]])
            label = _same("".join(map(str, row["pred_answer"])), row["answer"])
            yield Labelled("math", prompt, "".join(row["generated"][:1]), str(row["answer"]), label)


def _gsm_plus(rows: Any, _: Path) -> Rows:
    for row in rows:
        if "gold" in row:
            reply = row.get("model_prediction") or row.get("completion", "")
            yield Labelled("math", row.get("question") or row["input"], reply, str(row["gold"]), row["result"])


_ZERO_EVAL = "WildEval/ZeroEval"
TUNED_ON = {
    "GSM8K": ReplySet(_ZERO_EVAL, "result_dirs/gsm/*.json", _zero_eval("math")),
    "MATH level 5": ReplySet(_ZERO_EVAL, "result_dirs/math-l5/*.json", _zero_eval("math")),
    "CRUXEval": ReplySet(_ZERO_EVAL, "result_dirs/crux/*.json", _zero_eval("verbatim")),
    "MATH by Qwen": ReplySet("QwenLM/Qwen2.5-Math", "evaluation/data/eval_rm_maj_example/math_cot_100.jsonl", _qwen),
    "MATH by Llama": ReplySet(
        "henro25/Qwen2.5-Math", "evaluation/outputs/**/*thoughts-1*data_collection*.jsonl", _qwen
    ),
    "MMLU-Pro": ReplySet("TIGER-AI-Lab/MMLU-Pro", "eval_results/*.zip", _mmlu_pro),
    "BIG-Bench Hard": ReplySet("suzgunmirac/BIG-Bench-Hard", "code-davinci-002-outputs/*-cot/*000.json", _big_bench),
    "TheoremQA": ReplySet("TIGER-AI-Lab/TheoremQA", "outputs/*.jsonl", _theorem_qa),
    "GAOKAO-Bench": ReplySet("OpenLMLab/GAOKAO-Bench", "Results/*_obj/*.json", _gaokao),
    "MMMU-Pro": ReplySet("MMMU-Benchmark/MMMU", "mmmu-pro/output/*.jsonl", _mmmu_pro),
    "MATH-V": ReplySet("mathllm/MATH-V", "outputs/**/*CoT.jsonl", _math_vision),
    "EMMA": ReplySet("EMMA-Bench/EMMA", "results/EMMA-mini/*-source/*_[CD]*[Tt].json", _emma),
    "FinanceMath": ReplySet("yale-nlp/FinanceMath", "outputs/validation/processed_cot_outputs/*.json", _finance),
}
UNSEEN = {
    "FinanceReasoning": ReplySet(
        "BUPT-Reasoning-Lab/FinanceReasoning", "results/*/hard/cot/*/evaluation.json", _finance
    ),
    "TAT-QA": ReplySet("TIGER-AI-Lab/Program-of-Thoughts", "outputs/tatqa_cot_[gs]*.jsonl", _tat_qa),
    "GSM8K by GSM-Plus": ReplySet("qtli/GSM-Plus", "results/gsm8k_results/*.json", _gsm_plus),
}
