"""Turns a batch of logits into tokens, each row under its own request's settings."""

import hashlib
import struct
from collections import defaultdict
from dataclasses import dataclass

import torch

from inference_server.engine.sequence import Sequence
from inference_server.generation import Alternatives
from rl_base.kernels import Kernels

_COLDEST = 1e-6  # lower temperatures would overflow, and are greedy in effect


@dataclass(frozen=True)
class Draws:
    token_ids: list[int]
    log_probs: list[float]
    raw_log_probs: list[float]  # not finite where the logits were not
    top_log_probs: dict[int, Alternatives]  # by row, where asked for
    kept_ids: dict[int, list[int]]


def sample(logits: torch.Tensor, sequences: list[Sequence], kernels: Kernels) -> Draws:
    params = [sequence.request.params for sequence in sequences]
    temperatures = [p.temperature if p.temperature >= _COLDEST else 0.0 for p in params]
    truncations: dict[tuple[int, float, float, bool], list[int]] = defaultdict(list)
    alternatives: dict[int, list[int]] = defaultdict(list)
    for row, (p, temperature) in enumerate(zip(params, temperatures, strict=True)):
        if p.top_k or p.top_p < 1:
            truncations[p.top_k, p.top_p, temperature or 1.0, p.return_kept_ids].append(row)
        if p.top_log_probs:
            alternatives[p.top_log_probs].append(row)

    scores = _with_bias_and_penalties(logits, sequences)
    kept_ids: dict[int, list[int]] = {}
    if truncations and scores is logits:
        scores = logits.clone()
    for (top_k, top_p, temperature, return_kept_ids), rows in truncations.items():
        ids, kept_scores = _truncate(scores[rows], top_k, top_p, temperature)
        scores[rows] = torch.full_like(scores[rows], -torch.inf).scatter_(1, ids, kept_scores)
        if return_kept_ids:
            counts = (kept_scores > -torch.inf).sum(1).tolist()
            kept_ids |= {row: kept[:count] for row, kept, count in zip(rows, ids.tolist(), counts, strict=True)}

    uniforms = torch.tensor([_uniform(s) for s in sequences], dtype=torch.float64, device=logits.device)
    scale = torch.tensor(temperatures, device=logits.device)
    token_ids, log_probs = kernels.draw(scores, scale, uniforms)

    raw = log_probs.clone()
    altered = [
        row
        for row, p in enumerate(params)
        if temperatures[row] not in (0, 1) or p.top_k or p.top_p < 1 or _reshapes(sequences[row])
    ]
    if altered:
        raw[altered] = logits[altered].float().log_softmax(-1).gather(1, token_ids[altered, None])[:, 0]
        log_probs = torch.where(scale == 0, raw, log_probs)
    top: dict[int, Alternatives] = {}
    for count, rows in alternatives.items():
        top |= zip(rows, likeliest(logits[rows].float().log_softmax(-1), count), strict=True)
    return Draws(token_ids.tolist(), log_probs.tolist(), raw.tolist(), top, kept_ids)


def likeliest(log_probs: torch.Tensor, count: int) -> list[Alternatives]:
    values, ids = log_probs.topk(min(count, log_probs.shape[1]))
    return [list(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]


def _uniform(sequence: Sequence) -> float:
    """In [0, 1), from the seed, the sample and the position alone, so that batching cannot change a draw."""
    counter = struct.pack("QQQ", sequence.seed % 2**64, sequence.unsent.index, len(sequence.token_ids))
    return (int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest()) >> 16) / 2**48


def _reshapes(sequence: Sequence) -> bool:
    params = sequence.request.params
    return bool(params.logit_bias or params.presence_penalty or params.frequency_penalty)


def _with_bias_and_penalties(logits: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    shifts: dict[tuple[int, int], float] = {}
    for row, sequence in enumerate(sequences):
        params = sequence.request.params
        if params.presence_penalty or params.frequency_penalty:
            for token in sequence.token_ids[len(sequence.request.prompt) :]:
                shifts[row, token] = shifts.get((row, token), -params.presence_penalty) - params.frequency_penalty
        for token, bias in params.logit_bias:
            shifts[row, token] = shifts.get((row, token), 0.0) + bias
    if not shifts:
        return logits
    scores = logits.to(torch.float32, copy=True)
    rows, tokens = torch.tensor(list(shifts), device=logits.device).T
    scores[rows, tokens] += torch.tensor(list(shifts.values()), device=logits.device)
    return scores


def _truncate(scores: torch.Tensor, top_k: int, top_p: float, temperature: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The top-k ids, likeliest first, and their scores, which are -inf beyond top-p."""
    values, ids = scores.topk(min(top_k or scores.shape[1], scores.shape[1]))
    if top_p < 1:
        probabilities = (values.float() / temperature).softmax(-1)
        values[:, 1:].masked_fill_(probabilities.cumsum(-1)[:, :-1] >= top_p, -torch.inf)
    return ids, values
