"""The way from a token to its experts and back, with every sum in fp32 and in the order of the experts' ids."""

from typing import Any

import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

from rl_base.kernels import choose_kernels


class OrderedDispatcher(MoEAlltoAllTokenDispatcher):
    """Megatron's own adds up experts' outputs, and the gradients of their inputs, with atomics in the model's dtype."""

    def dispatch_preprocess(
        self, hidden_states: torch.Tensor, routing_map: torch.Tensor, probs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        copies = super().dispatch_preprocess(hidden_states.detach(), routing_map, probs.detach())
        # Read again only for the dtype in which tensor ranks exchange their parts of a product, as in a dense layer.
        self.probs = probs.detach().to(hidden_states.dtype)
        self._places = _places_of_copies(routing_map, self.config.moe_router_topk)
        return _Copies.apply(hidden_states.flatten(0, -2), probs, routing_map, self._places, *copies)

    def combine_postprocess(self, outputs: torch.Tensor) -> torch.Tensor:
        sums = _Sums.apply(outputs, self._places, self.reversed_local_input_permutation_mapping)
        # Each layer would otherwise hold these until its next micro-batch, and so through the rollouts.
        del self._places, self.reversed_local_input_permutation_mapping, self.routing_map, self.probs
        return sums.view(self.hidden_shape)


def _places_of_copies(routing_map: torch.Tensor, active_experts: int) -> torch.Tensor:
    """Each token's rows among the copies, which are sorted by expert and then by token; -1 where it has fewer."""
    places = routing_map.T.flatten().cumsum(0).view(routing_map.shape[::-1]).T * routing_map - 1
    return places.topk(active_experts).values.flip(1).contiguous()


class _Copies(torch.autograd.Function):
    """Gives gradients to the copies that Megatron made of the tokens and of their routing weights."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        _tokens, _probs, routing_map, places, copies, weights = inputs
        ctx.save_for_backward(routing_map, places)
        return copies, weights

    @staticmethod
    def backward(ctx: Any, grad_copies: torch.Tensor, grad_weights: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        routing_map, places = ctx.saved_tensors
        grad_tokens = choose_kernels(grad_copies.device, grad_copies.dtype).sum_rows(grad_copies, places)
        grad_probs = (
            grad_weights.new_zeros(routing_map.T.shape).masked_scatter_(routing_map.T.contiguous(), grad_weights).T
        )
        return grad_tokens, grad_probs, None, None, None, None


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: torch.Tensor, places: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tokens)
        return choose_kernels(outputs.device, outputs.dtype).sum_rows(outputs, places)

    @staticmethod
    def backward(ctx: Any, grad_sums: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return grad_sums.index_select(0, *ctx.saved_tensors), None, None
