"""CSV and TSV. The separator and the header are found by the config's columns; cells stay text, as typed."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from rollout.data.columns import Columns, DataError, fold, listing
from rollout.data.limits import MAX_CELL_CHARACTERS, check_column_count
from rollout.trajectory import Row

_SEPARATORS = (",", ";", "\t", "|")
_RECORDS_TO_SEARCH = 50
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_TOTALS = ("total", "totals", "grandtotal")

Record = tuple[int, list[str]]


@dataclass(frozen=True)
class _Header:
    separator: str
    line: int
    cells: list[str]
    known: int  # how many of the config's columns it has
    fit: float  # the share of the following records that are as wide


def read_delimited(text: str, columns: Columns) -> Iterator[tuple[int | str, Row]]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    candidates = [header for separator in _SEPARATORS if (header := _find_header(text, separator, columns))]
    if not candidates:
        return
    header = max(candidates, key=lambda it: (it.known, len(it.cells) > 1, it.fit, len(it.cells)))
    check_column_count(len(header.cells), header.line)
    try:
        names = columns.rename(header.cells)
    except ValueError as error:
        raise DataError(header.line, str(error)) from None
    needed = max((names.index(name) + 1 for name in columns.required + columns.optional if name in names), default=0)
    # A program may leave out empty cells at the end of a row, but those that the config reads must be there.
    least = needed or len(list(filter(None, names)))
    last_line = text.rstrip(f"\n {header.separator}").count("\n") + 1
    for line, cells in _body(text, header):
        if len(cells) < least or (len(cells) > len(names) and any(cell.strip() for cell in cells[len(names) :])):
            cause = f"the row has {len(cells)} cells and the header {len(names)}"
            advice = f"a cell with {header.separator!r} or a line break in it needs double quotes"
            raise DataError(line, f"{cause} ({advice}); {listing(header.cells)}")
        if not names[-1] and len(cells) >= len(names) and cells[len(names) - 1].strip():
            raise DataError(line, f"{cells[len(names) - 1]!r:.60} is in a column with no name; {listing(header.cells)}")
        if len(cells) > 1 and line == last_line and fold(cells[0]).rstrip(":") in _TOTALS:
            raise DataError(line, f"the last row starts with {cells[0]!r}, so it is a sum and not a task: remove it")
        row = dict(itertools.zip_longest(names, cells, fillvalue=""))
        row.pop("", None)
        yield line, row


def _find_header(text: str, separator: str, columns: Columns) -> _Header | None:
    records = list(itertools.islice(_records(text[: 1 << 22], separator, strict=False), _RECORDS_TO_SEARCH))
    if not records:
        return None
    wanted = {fold(name) for name in columns.required + columns.optional}
    known = [len(wanted & {fold(cell.strip(' "')) for cell in cells if len(cell) < 200}) for _, cells in records]
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in records]
    if max(known):
        at = max(range(len(records)), key=lambda at: (known[at], filled[at] > 1))
    else:  # a title fills fewer cells than the rows do
        usual = statistics.median_high(filled)
        at = next(at for at, count in enumerate(filled) if count >= usual or (count > 1 and not records[at][1][0]))
    line, cells = records[at]
    fit = statistics.fmean(len(other) == len(cells) for _, other in records[at:])
    return _Header(separator, line, cells, known[at], fit)


def _body(text: str, header: _Header) -> Iterator[Record]:
    padded = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    text = "\n" * (header.line - 1) + text.split("\n", header.line - 1)[-1]  # a title need not be valid CSV
    quoted = True
    if header.separator == "\t":  # many programs write TSV with no quoting, so a quote may be just a quote
        quoted = _is_quoted_properly(text, "\t")
    records = _records(text, header.separator, padded=padded, quoted=quoted)
    _, names = next(records)
    return (record for record in records if record[1] != names)  # joined files repeat the header


def _is_quoted_properly(text: str, separator: str) -> bool:
    limit = csv.field_size_limit(2**31 - 1)  # or a cell over the limit would pass for a stray quote
    try:
        return all(True for _ in _records(text, separator))
    except DataError:
        return False
    finally:
        csv.field_size_limit(limit)


def _records(
    text: str, separator: str, strict: bool = True, padded: bool = False, quoted: bool = True
) -> Iterator[Record]:
    """The records that are not blank, each with the line on which it starts."""
    reader = csv.reader(
        (line[0] for line in _LINE.finditer(text)),
        delimiter=separator,
        strict=strict,
        skipinitialspace=padded,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell is over the limit of {MAX_CELL_CHARACTERS:,} characters"
            raise DataError(line, f"{cause}: close its quote or, if it is that long, use JSON Lines") from None
        raise DataError(line, f'a quoted cell is not closed properly ({error}); write " inside one as ""') from None
