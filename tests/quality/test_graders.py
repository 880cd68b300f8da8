import dataclasses
import threading
import time
from contextlib import closing

import psutil
import pytest

from tests.support.project import wait_for
from tracemill.quality import grading
from tracemill.quality.grading.listed import options_in
from tracemill.quality.runner import Runner, child
from tracemill.quality.user_functions import Candidate
from tracemill.recipe import Source


@pytest.fixture(scope="module")
def score():
    def graded(grade, content, reference, prompt=""):
        grader = grading.load_grader(Source(path="x", grade=grade, reference_column="x"), runner, stop)
        return grader.call(
            Candidate([{"role": "user", "content": prompt}], "", content, [], [], [], reference=reference), stop
        )

    stop = threading.Event()
    with closing(Runner()) as runner:
        yield graded


@pytest.mark.parametrize(
    ("grade", "content", "reference", "expected"),
    [
        ("math", r"So it is $\boxed{\frac{1}{2}}$.", "0.5", 1),
        ("math", "She makes 9 * 2 = $18 every day.\n\n**Answer: 18**", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ("math", "The answer is 1,250.", "It takes 5 of them.\n#### 1,250", 1),
        ("math", r"\boxed{x^2+2x+1}", "(x+1)^2", 1),
        ("math", r"\boxed{3}", r"First $2$, and so $\boxed{3}$, not $4$.", 1),
        ("math", r"\boxed{2}", r"2\sqrt{3}", 0),
        ("math", "The answer is **CHF 2,000**.", "2000.0", 1),
        ("math", "The answer is -USD3.", "3", 0),
        ("math", "The answer is $9.81 million.", "9.808", None),
        ("math", "The answer is $9.83 million.", "9.808", 0),
        ("math", "The answer is 57.14%.", "0.5710000000000001", 1),
        ("math", "The answer is 58.14%.", "0.5710000000000001", 0),
        ("math", "I don't know.", "3", None),
        ("math", "7", "First add them all, and then take away the other 7", None),
        ("exact", "**Paris**.", "paris", 1),
        ("exact", "Let me see.\nThe answer is: Paris", '["Lutetia", "Paris"]\n', 1),
        ("exact", r"It is \boxed{\text{New York}}", "new  york", 1),
        ("exact", "Not Paris", "Paris", None),
        ("exact", "The answer is -5", "5", 0),
        ("exact", "The answer is .5", "5", 0),
        ("choice", "The answer is (B).", "B", 1),
        ("choice", "A is tempting, but the correct option is **C**.", "(c)", 1),
        ("choice", "**Answer:** D) Paris", "D. Paris", 1),
        ("choice", r"\boxed{\text{A}}", "A", 1),
        ("choice", "B. Because it is.", "B", 1),
        ("choice", "The answer is A because it fits.", "A", 1),
        ("choice", "The answer is A good question.", "A", None),
        ("choice", "The answer is A or B.", "A", None),
        ("choice", "The answer is Berlin.", "B", None),
        ("choice", "A. One\nB. Two", "B", None),
        ("choice", "It is option G:\n\nA: 5%; B: 7%; C: 9%", "G", None),
        ("choice", "The answer is A. No, wait: the answer is B.", "A", 0),
        ("choice", "\\boxed{A}\n\nQuestion: And which is next?\n\\boxed{B}", "B", None),
        ("math", "#### 4\n\nQ: What is 2 and 3?\n#### 5", "4", None),
        ("math", "Let me see.\nQuestion: What is 2 and 3?\n#### 5", "5", 1),
        ("verbatim", "The answer is Co.", "CO", 0),
        ("choice_from_0", "B", "1", 1),
        ("choice_from_1", "B", "1", 0),
        ("choice_from_1", "B", "0", None),
    ],
)
def test_scores(score, grade, content, reference, expected):
    assert score(grade, content, reference) == expected


LENGTHS = "How long is it?\nA. 9 cm\nB. 12 cm\nC. $\\frac{1}{2}$ cm\nD. $2\\sqrt{3}$ cm\nE. None of these\n\nBox it."
POINTS = "Which point is highest?\n(A) C\n(B) A\n(C) B\n(D) D"


@pytest.mark.parametrize("grade", ["choice", "math"])
@pytest.mark.parametrize(
    ("prompt", "content", "reference", "expected"),
    [
        (LENGTHS, r"\boxed{12}", "B", 1),
        (LENGTHS, r"\boxed{12 \mathrm{~cm}}", "A", 0),
        (LENGTHS, "The answer is 0.5, since it halves.", "C", 1),
        (LENGTHS, '{"answer": "2 √3"}', "D", 1),
        (LENGTHS, r"\boxed{\text{None of these}}", "E", 1),
        (LENGTHS, "\\boxed{12}\nThe answer is B.", "B", 1),
        (LENGTHS, r"\boxed{13}", "E", None),
        (LENGTHS, r"\boxed{12 m}", "B", None),
        (LENGTHS, r"\boxed{9} or \boxed{12}", "B", None),
        (LENGTHS, "The answer is not 12.", "B", None),
        (LENGTHS, "A side is \\boxed{9}.\nTherefore, the rod is 12 cm long.", "A", None),
        (LENGTHS, r"\boxed{(A) 12}", "A", None),
        ("Which?\nA. 5 m\nB. It can't be told from 2 sides", r"\boxed{5 m}", "A", 1),
        (LENGTHS, '{"answer": "B) 12 and A) 9"}', "B", None),
        (LENGTHS, r"\boxed{(B) 12}", "B", 1),
        ("Which?\nA. 5 m\nB. 5 cm", r"\boxed{5}", "A", None),
        ("Which?\nA. 0.5%\nB. 50%", r"\boxed{0.5}", "A", None),
        (POINTS, r"\boxed{C}", "A", None),
        (POINTS, r"\boxed{C}", "C", None),
        (POINTS, r"\boxed{(C)}", "C", 1),
        (POINTS, r"\boxed{D}", "D", 1),
        ("No list.", r"\boxed{12}", "B", None),
    ],
)
def test_a_value_stands_for_the_one_option_that_has_it(score, grade, prompt, content, reference, expected):
    assert score(grade, content, reference, prompt) == expected


@pytest.mark.parametrize(
    ("content", "reference", "expected"),
    [(r"\boxed{B}", "12", 1), ("The answer is (A).", "12", 0), (r"\boxed{B}", "13", None), (r"\boxed{F}", "12", None)],
)
def test_a_letter_stands_for_its_value_where_the_reference_is_a_value(score, content, reference, expected):
    assert score("math", content, reference, LENGTHS) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("The answer is Rome.", 1),
        (r"\boxed{\text{oslo}}", 0),
        ("Rome", 1),
        ("The answer is Rome or Oslo.", None),
        ("The answer is (A) Rome.", None),
        ("It has \\boxed{7} hills, but the answer is not listed.", None),
    ],
)
def test_words_stand_for_their_option(score, content, expected):
    assert score("choice", content, "B", "Which?\nA: Oslo\nB: Rome\nC: 7") == expected


@pytest.mark.parametrize(
    ("prompt", "is_listed"),
    [
        ("Say 'The answer is (A)'.\n\n(A) 3\n\n(B) 4\n\nThink first.", True),
        ("Which? (A) 3 (B) 4", True),
        (r"Which? $\textbf{(A) }3\qquad\textbf{(B)}\ 4", True),
        ("\\begin{align*}\n\\text{A)}\\ & 3 &\n\\text{B)}\\ & 4 \\\\\n\\end{align*}", True),
        ("An example:\nA. 1\nB. 2\nNow you:\nA. 3\nB. 4", False),
        ("A. 3\nC. 4", False),
        ("A. x = 3\nprint(x)\nB. x = 4\nprint(x)", False),
        ("A. Smith has 3, and B. Jones has 4.", False),
    ],
)
def test_options_count_only_where_the_last_question_lists_them_unmistakably(prompt, is_listed):
    example = [{"role": "user", "content": "A. 7\nB. 8"}, {"role": "assistant", "content": "A"}]
    assert options_in([*example, {"role": "user", "content": prompt}]) == ({"A": "3", "B": "4"} if is_listed else {})


@pytest.mark.parametrize(
    ("grade", "content", "reference", "expected"),
    [
        ("math", "One side is \\boxed{5}. We square it.\n\nTherefore, the area is 25.", "25", None),
        ("math", "One side is \\boxed{5}. We square it.\n\nTherefore, the area is 25.", "5", None),
        ("math", "One side is \\boxed{5}. We square it.\n\nTherefore, the area is 25.", "7", 0),
        ("math", "One side is \\boxed{5}.\nThe answer is 25, because we square it.", "5", None),
        ("math", "It is \\boxed{5}. So the side is 5 cm long.", "5", 1),
        ("math", "So it takes \\boxed{5} days to build 3 walls.", "5", 1),
        ("math", "It is \\boxed{5}. That is the length of all 4 sides.", "5", 1),
        ("choice", "At first \\boxed{A} fits. It is a metal, though.\nThus, option C is correct.", "A", None),
        ("choice", "It is \\boxed{A}. So option C is wrong.", "A", 1),
    ],
)
def test_a_box_does_not_outweigh_a_later_conclusion(score, grade, content, reference, expected):
    assert score(grade, content, reference) == expected


def test_an_answer_that_cannot_be_worked_out_in_time_has_no_score_and_holds_up_no_other(score, monkeypatch):
    assert score("math", "1", "1") == 1
    monkeypatch.setattr(grading, "_MATH", dataclasses.replace(grading._MATH, processor_seconds=0.5))
    assert score("math", r"\boxed{9^{9^{9^{9}}}}", "3") is None
    monkeypatch.undo()
    assert score("math", "3", "3") == 1


@pytest.mark.lengthy
def test_a_machine_that_stalls_does_not_make_a_right_answer_wrong(score):
    def stall():
        wait_for(lambda: sum(each.cpu_times().user for each in found) > before + 0.1)
        for each in found:
            each.suspend()
        time.sleep(5.1)  # math-verify's own limit is 5 s
        for each in found:
            each.resume()

    assert score("math", "1", "1") == 1
    found = [each for each in psutil.Process().children(True) if each.status() != psutil.STATUS_ZOMBIE]
    found = [each for each in found if child.__name__ in " ".join(each.cmdline())]
    before = sum(each.cpu_times().user for each in found)
    (stalling := threading.Thread(target=stall)).start()
    assert score("math", r"\boxed{(x+1)^{30}(x-1)^{30}\sin(x)^2+(x^2-1)^{30}\cos(x)^2}", "(x^2-1)^{30}") == 1
    stalling.join()


def test_math_reads_the_scale_in_the_prompt(score):
    assert score("math", "#### 5000", "5", "How many are there?") == 0
    assert score("math", "#### 5000", "5", "How many are there, in thousands?") is None
