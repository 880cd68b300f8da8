"""The `math` grader. It runs in the runner's child, on the main thread, and the caller has to limit its time.

Its comparisons give True, False, or None where it can't be told. Then the reply gets no score.
"""

from functools import partial

from tracemill.quality.grading import amounts, conventions, notation
from tracemill.quality.grading.answers import same_answer
from tracemill.quality.grading.latex import parsed
from tracemill.quality.grading.notation import Written
from tracemill.quality.grading.values import any_true, same_values


def score(content: str, reference: str, listed: dict[str, str] | None = None, question: str = "") -> float | None:
    """`listed` has the text of the prompt's options, by their letters. `question` is what the model was told."""
    gives = partial(_is_answer_of, content, listed=listed or {}, question=question)
    answers = amounts.of_reference(reference)
    if not answers:
        return None
    is_right = any_true([gives(answer) for answer in answers])
    if is_right is None:
        return None
    if is_right:
        return 1.0
    if len(answers) > 1 and gives(", ".join(answers)):
        return None  # the list may be the parts of one answer
    other_meaning = conventions.as_a_spreadsheet_means(reference)
    if other_meaning and gives(other_meaning):
        return None
    return 0.0


def _is_answer_of(content: str, answer: str, *, listed: dict[str, str], question: str) -> bool | None:
    """Whether the reply gives this answer. A reply that states two has to be right in both, or wrong in both."""
    right = notation.read(answer)
    if amounts.is_placeholder(right):
        return None
    if not right.words and all(parsed(value) is None for value in right.values):
        return None
    results: set[bool | None] = set()
    for given in amounts.of_reply(content, right):
        if listed and (right.is_only_an_option or given.is_only_an_option):
            results.add(_same_option(right, given, listed))
        else:
            results.add(_same_amount(right, given, question=question, reply=content))
    return results.pop() if len(results) == 1 else None


def _same_amount(right: Written, given: Written, *, question: str, reply: str) -> bool | None:
    """Compare two answers in the light of the words around them."""
    same = same_answer(right, given)
    if same is False and conventions.may_be_one_amount(right, given, question=question, reply=reply):
        return None
    if same is None and given.scale and not right.scale and conventions.is_on_the_scale_asked_for(given, question):
        return same_values(right.values, given.doubtful) or None
    return same


def _same_option(right: Written, given: Written, listed: dict[str, str]) -> bool | None:
    """For a letter, and a letter or a value."""
    options = {letter: notation.read(text) for letter, text in listed.items()}
    if given.option and given.option not in options:
        return None
    if given.is_only_an_option:
        if any(option.text == given.text for letter, option in options.items() if letter != given.option):
            return None  # the letter is another option's value too
    elif given.option and given.values and not same_answer(options[given.option], given):
        return None  # the value after the letter is not that option's
    right_letter = right.option or _letter_of(right, options)
    given_letter = given.option or _letter_of(given, options)
    return right_letter == given_letter if right_letter in options and given_letter else None


def _letter_of(value: Written, options: dict[str, Written]) -> str:
    """Empty unless the value is that of exactly one option."""
    letters = [letter for letter, option in options.items() if same_answer(option, value)]
    return letters[0] if len(letters) == 1 else ""
