"""Tree attention on a CPU, through attention.h."""

import torch

from rl_base.kernels.native.library import Library
from rl_base.kernels.rope.reference import rotary_dim
from rl_base.kernels.tree_attention.reference import AttentionGradients, AttentionInputs, TreeAttention


class CpuTreeAttention(TreeAttention):
    library: Library

    def tree_attention_forward(self, inputs: AttentionInputs) -> tuple[torch.Tensor, torch.Tensor]:
        sizes = nodes, prefix, heads, _, head_dim, _ = _attention_sizes(inputs)
        output = inputs.qkv.new_empty(nodes - prefix, heads, head_dim)
        normalizers = torch.empty(heads, nodes - prefix)
        self.library("tree_attention", output, normalizers, *inputs[:-1], float(inputs.eps), *sizes)
        return output, normalizers

    def tree_attention_backward(
        self, inputs: AttentionInputs, output: torch.Tensor, normalizers: torch.Tensor, grad_output: torch.Tensor
    ) -> AttentionGradients:
        grad_norm = None if inputs.qk_norm is None else torch.empty_like(inputs.qk_norm)
        gradients = torch.empty_like(inputs.qkv), torch.empty_like(inputs.prefix_kv), grad_norm
        saved = (output, normalizers, *inputs[:-1], float(inputs.eps))
        self.library("tree_attention_backward", *gradients, grad_output, *saved, *_attention_sizes(inputs))
        return gradients


def _attention_sizes(inputs: AttentionInputs) -> tuple[int, ...]:
    _, kv_heads, slots, head_dim = inputs.qkv.shape
    rotary = rotary_dim(inputs.rotations, head_dim)
    return len(inputs.ends), len(inputs.prefix_kv), kv_heads * (slots - 2), kv_heads, head_dim, rotary
