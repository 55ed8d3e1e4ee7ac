"""One rank's experts as two stacked weights, so that a layer takes two grouped products however many there are."""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from megatron_rl.trainer.backend.cheap_results import cheap
from rl_base.devices.transfers import upload
from rl_base.kernels import choose_kernels


class GroupedExperts(torch.nn.Module):
    """Stands in for Megatron's `SequentialMLP`, and keeps its keys in a checkpoint."""

    def __init__(self, sequential: Any) -> None:
        super().__init__()
        count, first = len(sequential.local_experts), sequential.local_experts[0]
        self.linear_fc1, self.linear_fc2 = (_stacked(it.weight, count) for it in (first.linear_fc1, first.linear_fc2))

    def forward(self, rows: torch.Tensor, counts: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, None]:
        """`rows` are sorted by expert, and `counts`, on the host, has each one's. `scales` are the routing weights."""
        ends = upload(counts.cumsum(0, dtype=torch.int32).numpy(), rows.device)
        gate_up = _GroupedLinear.apply(rows, self.linear_fc1, ends)
        swiglu = partial(choose_kernels(rows.device, rows.dtype).swiglu, gate_up)
        gated = _scaled(cheap(swiglu), scales)
        vars(gated)["compute"] = lambda: _scaled(swiglu(), scales)
        return _GroupedLinear.apply(gated, self.linear_fc2, ends), None

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None) -> dict[str, Any]:
        replica = (0, 0, parallel_state.get_expert_data_parallel_rank())
        return {
            prefix + name: ShardedTensorFactory(
                f"{prefix}experts.{name}.weight", stack, partial(_shards, sharded_offsets, split), torch.cat, replica
            )
            for name, stack, split in (("linear_fc1", self.linear_fc1, 0), ("linear_fc2", self.linear_fc2, 1))
        }


def _stacked(weight: Any, count: int) -> torch.nn.Parameter:
    stack = torch.nn.Parameter(weight.new_empty(count, *weight.shape))
    tensor_parallel.set_tensor_model_parallel_attributes(stack, True, weight.partition_dim + 1, 1)
    vars(stack)["allreduce"] = weight.allreduce  # false where only some data ranks hold it
    return stack


def _shards(layer_offsets: tuple, split: int, key: str, stack: torch.Tensor, replica: Any, _: Any) -> list[Any]:
    """Each expert's matrix, or its gate rows and then its up rows, with their place in the whole tensor."""
    experts = parallel_state.get_expert_model_parallel_group()
    tensors = parallel_state.get_tensor_model_parallel_group()
    axis, parts = len(layer_offsets), 2 if split == 0 else 1
    return [
        ShardedTensor.from_rank_offsets(
            key,
            rows,
            *layer_offsets,
            (axis, experts.rank() * len(stack) + index, experts.size() * len(stack)),
            (axis + 1 + split, part * tensors.size() + tensors.rank(), parts * tensors.size()),
            replica_id=replica,
            prepend_axis_num=axis + 1,
        )
        for index, matrix in enumerate(stack.detach())
        for part, rows in enumerate(matrix.chunk(parts))
    ]


def _scaled(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (rows * scales[:, None]).to(rows.dtype)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows)
        ctx.stack, ctx.ends = stack, ends
        return choose_kernels(rows.device, rows.dtype).grouped_matmul(rows, stack.transpose(1, 2), ends)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        kernels, grad_output = choose_kernels(grad_output.device, grad_output.dtype), grad_output.contiguous()
        # Straight into Megatron's fp32 gradient buffer, as its own linear layers do.
        kernels.add_grouped_products(ctx.stack.main_grad, grad_output, ctx.saved_tensors[0], ctx.ends)
        return kernels.grouped_matmul(grad_output, ctx.stack, ctx.ends), None, None
