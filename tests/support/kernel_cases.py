"""Random inputs for the kernels that read the paged cache."""

import itertools
import os
from dataclasses import dataclass

import torch

from inference_server.kernels.cpu.library import supported_instruction_sets
from inference_server.kernels.layout import LayerCache, StepBatch

_FASTEST, *_OTHERS = supported_instruction_sets()
_DTYPES = (torch.bfloat16, torch.float32)
BUILDS = [(_FASTEST, torch.float32), (_FASTEST, torch.bfloat16), *zip(_OTHERS, itertools.cycle(_DTYPES))]
if "ONLY_KERNEL_BUILD" in os.environ:
    BUILDS = [(os.environ["ONLY_KERNEL_BUILD"], torch.bfloat16)]


def assert_close(found, expected):
    tolerance = 2e-2 if expected.dtype == torch.bfloat16 else 2e-5
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@dataclass
class Step:
    qkv: torch.Tensor
    qk_norm: torch.Tensor | None
    rotations: torch.Tensor
    cache: LayerCache
    batch: StepBatch

    def run(self, kernels):
        cache = LayerCache(self.cache.keys.clone(), self.cache.values.clone())
        query = kernels.rope_and_cache(self.qkv, self.qk_norm, 1e-6, self.rotations, cache, self.batch)
        attended = kernels.attention(query, cache, self.batch)
        assert attended.isfinite().all()
        return query, cache.keys, cache.values, attended


def random_step(rng, dtype, device="cpu"):
    """Prefills and decodes, some on shared blocks. Every slot that no token has written holds NaN."""
    kv_heads, group, size = rng.randint(1, 3), rng.choice([1, 2, 3, 7]), rng.choice([16, 16, 32, 48])
    head_dim = rng.choice([2, 16, 24, 64, 80, 128])
    keys = torch.full((64, kv_heads, head_dim, size), torch.nan, dtype=dtype)
    values = torch.full((64, kv_heads, size, head_dim), torch.nan, dtype=dtype)
    free = rng.sample(range(64), 64)
    shared, tables, positions, sequences = [free.pop(), free.pop()], [], [], []
    for row in range(rng.randint(1, 6)):
        blocks = shared[: rng.randint(0, 2)]
        start = len(blocks) * size + rng.choice([0, rng.randint(0, 40)])
        end = start + rng.choice([1, 1, rng.randint(2, 40)])
        blocks += [free.pop() for _ in range(-(-end // size) - len(blocks))]
        for index, block in enumerate(blocks):
            written = max(start - index * size, 0)
            keys[block, :, :, :written].normal_()
            values[block, :, :written].normal_()
        tables.append(blocks + [0] * (8 - len(blocks)))
        positions += range(start, end)
        sequences += [row] * (end - start)
    columns = [torch.tensor(column, dtype=torch.int32, device=device) for column in (positions, sequences, tables)]
    starts = torch.tensor([*map(sequences.index, range(len(tables))), len(sequences)], dtype=torch.int32, device=device)
    angles = 6 * torch.rand(200, head_dim // 2)
    return Step(
        qkv=torch.randn(len(positions), kv_heads * (group + 2) * head_dim).to(device, dtype),
        qk_norm=rng.choice([None, torch.rand(2, head_dim).to(device, dtype)]),
        rotations=torch.cat([angles.cos(), angles.sin()], 1).to(device),
        cache=LayerCache(keys.to(device), values.to(device)),
        batch=StepBatch(columns[0], *columns, starts, int(starts.diff().max())),
    )
