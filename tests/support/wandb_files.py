"""Reads an offline W&B run back from its transaction log."""

import json

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _FILE_HEADER, _CHUNK_HEADER = 32768, 7, 7
_FULL, _LAST = 1, 4


def read_records(run):
    """The log is in LevelDB's format: blocks of chunks, each with a checksum, a length and a kind."""
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        data, offset, record = path.read_bytes(), _FILE_HEADER, b""
        while offset + _CHUNK_HEADER <= len(data):
            if (room := _BLOCK - offset % _BLOCK) < _CHUNK_HEADER:
                offset += room
                continue
            length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
            offset += _CHUNK_HEADER + length
            record += data[offset - length : offset]
            if kind in (_FULL, _LAST):
                yield Record.FromString(record)
                record = b""


def read_offline_history(run):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in read_records(run)
        if record.HasField("history")
    ]
