"""The output layer and log-softmax in one, a chunk of rows at a time, over a vocabulary split among ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megatron_rl.packing import PackedBatch

_CHUNK_LOGITS = 2**24
# The backward pass recomputes only the chunks beyond this many logits.
_KEPT_LOGITS = 2**26


@dataclass(frozen=True)
class VocabularyShard:
    first_id: int
    size: int  # without padding rows, which nothing can sample
    group: dist.ProcessGroup

    def reduce(self, values: torch.Tensor, operation: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        if self.group.size() > 1:
            dist.all_reduce(values, operation, self.group)
        return values


def sampled_log_probs(
    hidden: torch.Tensor, weight: torch.Tensor, batch: PackedBatch, shard: VocabularyShard
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each term's log-probability and entropy, in the distribution it was sampled from."""
    return _SampledLogProbs.apply(hidden.index_select(0, batch.nodes), weight, batch, shard, torch.is_grad_enabled())


class _SampledLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, batch: PackedBatch, shard: VocabularyShard, keep: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = hidden.new_zeros(len(batch.targets), dtype=torch.float32)
        peaks, totals, moments = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        ctx.exponentials = {}
        for rows, terms, places in _chunks(batch, shard):
            scores = _scores(hidden[rows], weight, batch, rows, shard)
            peaks[rows] = shard.reduce(scores.amax(1), dist.ReduceOp.MAX)
            scores -= peaks[rows, None]
            chosen[terms] = scores.view(-1)[places]
            exponentials = scores.exp()
            totals[rows] = exponentials.sum(1)
            moments[rows] = scores.mul_(exponentials).nansum(1)  # cut ids give 0 times infinity
            if keep and rows.stop * shard.size <= _KEPT_LOGITS:
                ctx.exponentials[rows.start] = exponentials
        log_totals = shard.reduce(totals).log()
        entropy = log_totals - shard.reduce(moments) / totals
        ctx.save_for_backward(hidden, weight, peaks, totals, entropy)
        ctx.batch, ctx.shard = batch, shard
        ctx.set_materialize_grads(False)
        return shard.reduce(chosen) - log_totals[batch.distributions], entropy[batch.distributions]

    @staticmethod
    def backward(
        ctx: Any, of_log_probs: torch.Tensor | None, of_entropy: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, peaks, totals, entropy = ctx.saved_tensors
        batch, shard = ctx.batch, ctx.shard
        if of_log_probs is None:
            of_log_probs = totals.new_zeros(len(batch.targets))

        def by_row(of_terms: torch.Tensor) -> torch.Tensor:
            return torch.zeros_like(totals).index_add_(0, batch.distributions, of_terms) / batch.temperatures

        pull, spread = by_row(of_log_probs), None if of_entropy is None else by_row(of_entropy)
        push = of_log_probs / batch.temperatures[batch.distributions]
        of_hidden, of_weight = torch.empty_like(hidden), torch.zeros_like(weight)
        for rows, terms, places in _chunks(batch, shard):
            gradient = ctx.exponentials.pop(rows.start, None)
            if gradient is None:
                gradient = _scores(hidden[rows], weight, batch, rows, shard).sub_(peaks[rows, None]).exp_()
            if spread is None:
                gradient *= (-pull / totals)[rows, None]
            else:
                p = gradient.div_(totals[rows, None])
                gradient = -p * (pull + spread * entropy)[rows, None] - spread[rows, None] * torch.xlogy(p, p)
            gradient.view(-1).index_add_(0, places, push[terms])
            gradient = gradient.to(weight.dtype)
            of_hidden[rows] = gradient @ weight[: shard.size]
            of_weight[: shard.size].addmm_(gradient.T, hidden[rows])
        return of_hidden, of_weight, None, None, None


def _chunks(batch: PackedBatch, shard: VocabularyShard) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Rows, the terms whose targets lie in those rows and in this shard, and where in the chunk they lie."""
    columns = batch.targets - shard.first_id
    here = (columns >= 0) & (columns < shard.size)
    size = int(shard.reduce(columns.new_tensor(shard.size), dist.ReduceOp.MAX))
    step = max(_CHUNK_LOGITS // size, 1)
    for start in range(0, len(batch.nodes), step):
        rows = batch.distributions - start
        terms = (here & (rows >= 0) & (rows < step)).nonzero()[:, 0]
        yield slice(start, min(start + step, len(batch.nodes))), terms, rows[terms] * shard.size + columns[terms]


def _scores(
    hidden: torch.Tensor, weight: torch.Tensor, batch: PackedBatch, rows: slice, shard: VocabularyShard
) -> torch.Tensor:
    """Logits over the temperature, and -inf for ids that the sampler had cut."""
    scores = (hidden @ weight[: shard.size].T).float()
    if (batch.temperatures[rows] != 1).any():
        scores /= batch.temperatures[rows, None]
    if batch.kept_ids.shape[1]:
        columns = batch.kept_ids[rows] - shard.first_id
        columns = columns.masked_fill((columns < 0) | (columns >= shard.size), shard.size)
        cut = (batch.kept_ids[rows, :1] >= 0).repeat(1, shard.size + 1).scatter_(1, columns, False)
        scores.masked_fill_(cut[:, :-1], -torch.inf)
    return scores
