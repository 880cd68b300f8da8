"""An Excel workbook's rows. Each cell is the text that a person would have typed, as in a CSV file."""

import datetime
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, BinaryIO
from xml.etree.ElementTree import ParseError
from xml.parsers import expat

from tracemill.errors import suggestion
from tracemill.sources.formats.delimited import HEADER_WITHIN, Record, no_header, table_rows
from tracemill.sources.rows import IsHeader, Row, Unreadable, column_name

_MOST_UNPACKED_BYTES = 1 << 30
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    ParseError,
    expat.ExpatError,
    LookupError,
    ValueError,
    EOFError,
    RuntimeError,
)


def workbook_rows(stream: BinaryIO, sheet: str | None, is_header: IsHeader) -> Iterator[Row]:
    try:
        with closing(_open(stream)) as book:
            chosen = _choose(book, sheet, is_header)
            if (header := _header(chosen, is_header)) is None:
                raise no_header(max((cells for _, cells in _top(chosen)), key=len, default=[]))
            number, names = header
            yield from table_rows(names, _below_header(chosen, number, names), open_ended=True)
    except _DAMAGE as error:
        raise Unreadable(f"it is damaged or cut short ({error}). Save it again") from None


def _open(stream: BinaryIO) -> Any:
    import openpyxl

    members = zipfile.ZipFile(stream).infolist()
    if not any(member.filename.startswith("xl/workbook.xml") for member in members):
        raise Unreadable("it is a zip archive, and no Excel workbook. Unpack it, or save it as .xlsx or CSV")
    if (size := sum(member.file_size for member in members)) > _MOST_UNPACKED_BYTES:
        raise Unreadable(f"it unpacks to {size >> 20:,} MB, over the limit of 1,024. Save it as CSV")
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it passes over
        return openpyxl.load_workbook(stream, read_only=True, data_only=True)


def _choose(book: Any, name: str | None, is_header: IsHeader) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if name is not None:
        for title, sheet in sheets.items():
            if title.strip().casefold() == name.strip().casefold():
                return sheet
        raise Unreadable(f"it has no sheet {name!r}. {suggestion(name, sheets).rstrip('.')}")
    visible = [sheet for sheet in sheets.values() if sheet.sheet_state == "visible"]
    with_prompts = [sheet for sheet in visible if _header(sheet, is_header)]
    if len(with_prompts) > 1:
        titles = ", ".join(sheet.title for sheet in with_prompts)
        raise Unreadable(f"several sheets have prompts ({titles}). Set the source's `sheet`, with a source for each")
    return (with_prompts or visible or book.worksheets)[0]


def _header(sheet: Any, is_header: IsHeader) -> tuple[int, list[str]] | None:
    """The header's row number and names. A lone cell above a wider header is a title, such as "Questions"."""
    headers = [(number, names) for number, names in _top(sheet) if is_header(names)]
    for number, names in headers:
        if len([name for name in names if name]) > 1:
            return number, names
    return headers[0] if headers else None


def _top(sheet: Any) -> list[tuple[int, list[str]]]:
    rows = islice(_records(sheet), HEADER_WITHIN)
    return [(number, list(map(column_name, cells))) for number, cells in rows if isinstance(cells, list)]


def _below_header(sheet: Any, header_row: int, names: list[str]) -> Iterator[Record]:
    """A merged cell counts in each of its rows, though the file has its value only in the first."""
    merges_by_row = defaultdict[int, list[Any]](list)
    for merge in _merges(sheet):
        merges_by_row[merge.min_row].append(merge)
    spanning: list[tuple[Any, str | None]] = []  # each merge that is open, with its text; None if that is unreadable
    for number, cells in islice(_records(sheet), header_row, None):
        spanning = [(merge, text) for merge, text in spanning if number <= merge.max_row]
        for merge in merges_by_row.get(number, ()):
            text = None if isinstance(cells, str) else "".join(cells[merge.min_col - 1 : merge.min_col])
            spanning.append((merge, text))
        # A row with nothing of its own is only the lower part of the row above.
        if isinstance(cells, list) and any(cells):
            yield number, _filled(cells, spanning, names)
        else:
            yield number, cells


def _filled(cells: list[str], spanning: list[tuple[Any, str | None]], names: list[str]) -> list[str] | str:
    """A row's cells with the merged ones filled in, or else what is wrong with it."""
    cells = cells + [""] * (len(names) - len(cells))
    for merge, text in spanning:
        columns = [at for at, name in enumerate(names) if name and merge.min_col <= at + 1 <= merge.max_col]
        if columns and text is None:
            return f"its merged cell {merge.coord} begins in a row that holds an error"
        if len(columns) > 1 and text:
            return f"its cell {merge.coord} is merged across columns, as a heading is. If it is none, unmerge it"
        for at in columns:
            cells[at] = text or ""
    return cells


def _merges(sheet: Any) -> list[Any]:
    """They stand after the rows, and openpyxl gives them only for a sheet that it holds whole in memory."""
    from openpyxl.worksheet.cell_range import CellRange

    found = []

    def note(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            found.append(CellRange(attributes["ref"]))

    parser = expat.ParserCreate()
    parser.StartElementHandler = note
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return found


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs write wrong ones, which would cut rows off
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if error := next((cell for cell in cells if cell.data_type == "e"), None):
            yield number, f"its cell {error.coordinate} holds the error {error.value}"
        else:
            yield number, list(map(_as_typed, cells))


def _as_typed(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case int() | float() if "%" in (cell.number_format or ""):
            return f"{value * 100:.15g}%"
        case int() if set(zeros := cell.number_format or "") == {"0"}:  # as for 007
            return str(value).zfill(len(zeros))
        case float():
            return f"{value:.15g}"
        case datetime.datetime():
            return value.isoformat(" ").removesuffix(" 00:00:00")
        case datetime.time():
            return f"{value.hour}:{value:%M:%S}".removesuffix(":00")
    return str(unescape(str(value))).replace("\r\n", "\n").strip()
