"""Numbers in sentences and in tables."""

from collections.abc import Iterable, Sequence


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """A number with its noun: "1 chunk", "2 replies", "1,200 stored rows".

    `plural` is for words that the usual endings get wrong, as in `counted(n, "row fails", "rows fail")`.
    """
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or _plural(noun)}"


def _plural(noun: str) -> str:
    if noun.endswith("y") and noun[-2] not in "aeiou":
        return f"{noun[:-1]}ies"
    if noun.endswith(("s", "x", "ch", "sh")):
        return f"{noun}es"
    return f"{noun}s"


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]], *, figures: bool = False) -> list[str]:
    """Whole numbers get separators, and their columns are set to the right. With `figures`, all but the first are."""
    columns = []
    for number, (name, *cells) in enumerate(zip(header, *rows, strict=True)):
        are_whole = all(isinstance(cell, int) for cell in cells)
        texts = [str(name), *(f"{cell:,}" if are_whole else str(cell) for cell in cells)]
        align = str.rjust if are_whole or (figures and number > 0) else str.ljust
        width = max(map(len, texts))
        columns.append([align(text, width) for text in texts])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
