"""Parquet and Arrow files, and Hugging Face data sets."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rl_base.runtime.errors import InputError
from rl_base.runtime.plugins import require_extra
from rollout.data.columns import DataError
from rollout.data.source import HubSource
from rollout.trajectory import Row


def read_parquet(path: Path) -> Iterator[tuple[int | str, Row]]:
    require_extra("pyarrow", "data", f"reading {path}")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _numbered(batch.to_pylist() for batch in file.iter_batches())
    except pyarrow.ArrowException as error:
        raise DataError(None, f"this is not a readable Parquet file: {error}") from error


def read_arrow(path: Path) -> Iterator[tuple[int | str, Row]]:
    """A file from the cache of the datasets library."""
    require_extra("pyarrow", "data", f"reading {path}")
    import pyarrow

    try:
        with pyarrow.ipc.open_stream(path) as batches:
            yield from _numbered(batch.to_pylist() for batch in batches)
    except pyarrow.ArrowException as error:
        raise DataError(None, f"this is not a readable Arrow stream: {error}") from error


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def read_dataset(source: HubSource, default_split: str) -> Iterator[tuple[int | str, Row]]:
    require_extra("datasets", "data", f"reading {source}")
    import datasets

    datasets.disable_progress_bars()
    split = source.split or default_split
    try:
        if is_saved_dataset(Path(source.name)):
            dataset = datasets.load_from_disk(source.name)
            if isinstance(dataset, datasets.DatasetDict):
                if split not in dataset:
                    raise InputError(f"it has no split {split!r}, only {', '.join(map(str, dataset))}")
                dataset = dataset[split]
        else:
            dataset = datasets.load_dataset(source.name, source.subset, split=split)
    except Exception as error:  # the library has no one base class for its errors
        raise DataError(None, f"cannot be loaded: {error.__cause__ or error}") from error
    return _numbered(batch.to_pylist() for batch in dataset.with_format("arrow").iter(10_000))


def _numbered(batches: Iterable[list[Row]]) -> Iterator[tuple[int | str, Row]]:
    return ((f"row {number}", row) for number, row in enumerate((row for batch in batches for row in batch), 1))
