"""The largest data files that are read."""

from rollout.data.columns import DataError

MAX_UNPACKED_BYTES = 2**31
MAX_COLUMNS = 16_384  # as many as a spreadsheet has
MAX_CELL_CHARACTERS = 2**25  # in CSV and TSV, whose reader takes four bytes for each


def check_column_count(count: int, place: int | str) -> None:
    if count > MAX_COLUMNS:
        raise DataError(place, f"there are {count:,} columns; the limit is {MAX_COLUMNS:,}")
