"""A layer's second half: one gated MLP, or a mixture of experts."""

import torch

from rl_base.kernels import Kernels, LayerCache, Matrix, StepBatch
from rl_base.models.architecture import Architecture

Places = dict[str, tuple[Matrix, int]]  # where each Hugging Face weight's first row goes


class Dense:
    def __init__(self, shape: Architecture, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> None:
        self._kernels = kernels
        self.gate_up = kernels.matrix(2 * shape.ffn_size, shape.hidden_size, dtype, device)
        self.down = kernels.matrix(shape.hidden_size, shape.ffn_size, dtype, device)
        self.places = _gated_places("", self.gate_up, self.down, shape.ffn_size)

    def __call__(self, x: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        return self.down(self._kernels.swiglu_forward(self.gate_up(x)))


class Mixture:
    def __init__(self, shape: Architecture, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._kernels = shape, kernels
        self._router = kernels.matrix(shape.experts, shape.hidden_size, dtype, device)
        self._gate_up = kernels.expert_matrices(shape.experts, 2 * shape.ffn_size, shape.hidden_size, dtype, device)
        self._down = kernels.expert_matrices(shape.experts, shape.hidden_size, shape.ffn_size, dtype, device)
        self.places: Places = {"gate.weight": (self._router, 0)}
        for index, pair in enumerate(zip(self._gate_up.matrices, self._down.matrices, strict=True)):
            self.places |= _gated_places(f"experts.{index}.", *pair, shape.ffn_size)

    def __call__(self, x: torch.Tensor, cache: LayerCache, batch: StepBatch) -> torch.Tensor:
        shape = self._shape
        weights, experts = self._router(x).float().softmax(-1).topk(shape.active_experts)
        if shape.renormalize_routing:
            weights = weights / weights.sum(-1, keepdim=True)
        # Kept with the keys and values, so that a cached prefix still knows how it was routed.
        assert cache.routing is not None
        cache.routing.index_put_(batch.slots(cache.routing.shape[1]), experts.to(cache.routing.dtype))

        by_expert, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(by_expert, torch.arange(shape.experts, device=x.device), right=True, out_int32=True)
        gate_up = self._gate_up(x.index_select(0, order // shape.active_experts), ends)
        outputs = self._down(self._kernels.swiglu_forward(gate_up), ends).index_select(0, order.argsort())
        parts = (outputs.unflatten(0, experts.shape) * weights.unsqueeze(-1)).unbind(1)
        return sum(parts[1:], parts[0]).to(x.dtype)  # in an order that the batch cannot change


def _gated_places(prefix: str, gate_up: Matrix, down: Matrix, ffn_size: int) -> Places:
    places = {"gate_proj": (gate_up, 0), "up_proj": (gate_up, ffn_size), "down_proj": (down, 0)}
    return {f"{prefix}{name}.weight": place for name, place in places.items()}
