"""The sampling settings that decide which operations a draw takes. Rows that agree in them are drawn together."""

from typing import NamedTuple, Self

from inference_server.generation import SamplingParams


class DrawOptions(NamedTuple):
    top_k: int
    top_p: float
    kept_ids: int  # how many are returned, at most
    top_log_probs: int
    shifted: bool  # by a bias or penalties

    @classmethod
    def of(cls, params: SamplingParams, vocab_size: int) -> Self:
        top_k, alternatives = min(params.top_k, vocab_size), min(params.top_log_probs, vocab_size)
        shifted = bool(params.logit_bias) or params.has_penalties
        return cls(top_k, params.top_p, top_k * params.return_kept_ids, alternatives, shifted)

    @property
    def width(self) -> int:
        """The numbers that a draw gives: its id, two log-probabilities, the kept ids and the alternatives."""
        return 3 + self.kept_ids + 2 * self.top_log_probs
