"""Bytes between the ranks of a gloo group."""

import torch
import torch.distributed as dist


def broadcast_frame(frame: bytes = b"", group: dist.ProcessGroup | None = None) -> bytes:
    """Rank 0's frame, on every rank."""
    dist.broadcast(size := torch.tensor(len(frame)), 0, group)
    received = bytearray(frame or int(size))
    dist.broadcast(torch.frombuffer(received, dtype=torch.uint8), 0, group)
    return bytes(received)
