"""Drawing tokens in plain torch."""

import torch


class Sampling:
    def draw(
        self, logits: torch.Tensor, temperatures: torch.Tensor, uniforms: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's token at quantile `uniforms`, and its log-probability, which is NaN for non-finite logits.

        Temperature 0 takes the likeliest token, with its log-probability at temperature 1.
        """
        greedy = temperatures == 0
        log_probs = (logits.float() / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)
        cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
        drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]
        tokens = torch.where(greedy, logits.argmax(-1), drawn.clamp(max=logits.shape[1] - 1))
        return tokens, log_probs.gather(1, tokens[:, None])[:, 0]
