import pytest

from tracemill.wording import counted


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((1, "chunk"), "1 chunk"),
        ((0, "chunk"), "0 chunks"),
        ((1200, "stored reply"), "1,200 stored replies"),
        ((2, "key"), "2 keys"),
        ((2, "process"), "2 processes"),
        ((2, "batch"), "2 batches"),
        ((1, "row fails", "rows fail"), "1 row fails"),
        ((2, "row fails", "rows fail"), "2 rows fail"),
    ],
)
def test_a_noun_agrees_with_its_number(arguments, words):
    assert counted(*arguments) == words
