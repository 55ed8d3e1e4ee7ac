"""The parts of a Megatron layer that run on our kernels. Megatron keeps the parallel linear layers between them."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP

from megatron_rl.kernels import choose_kernels


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        # Tells Megatron to sum this gradient over the tensor ranks, which each see other tokens.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return choose_kernels(x.device, x.dtype).rms_norm(x, self.weight, self.eps)


class TreeAttention(torch.nn.Module):
    """As `core_attention`. In place of a mask and a bias it is handed each node's subtree end and rotation."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        subtree_ends: torch.Tensor,
        attention_bias: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        heads = (tensor.squeeze(1) for tensor in (query, key, value))  # from [nodes, 1, heads, head_dim]
        attended = choose_kernels(query.device, query.dtype).attention(*heads, attention_bias, subtree_ends)
        return attended.flatten(1).unsqueeze(1)


class GatedMLP(MLP):
    def forward(self, hidden_states: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        gate_up = self.linear_fc1(hidden_states)[0]
        return self.linear_fc2(choose_kernels(gate_up.device, gate_up.dtype).swiglu(gate_up))
