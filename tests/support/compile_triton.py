"""Compiles each Triton program as a step of Qwen3-8B launches it, which needs no GPU, and prints what it compiled."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from rl_base.kernels import (
    AttentionInputs,
    LayerCache,
    SoftmaxGradient,
    StepBatch,
    triton_kernels,
)

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32"}
TYPES |= {torch.int64: "*i64", int: "i32", float: "fp32"}


def compile_in_place_of_launch(program, *arguments, grid, warmup, **options):
    named = dict(zip(program.arg_names, arguments, strict=True))
    constants = {name: value for name, value in named.items() if name.isupper() or value is None}
    types = {
        name: "constexpr" if name in constants else TYPES[getattr(value, "dtype", type(value))]
        for name, value in named.items()
    }
    aligned = [p.num for p in program.params if torch.is_tensor(named[p.name]) and not p.do_not_specialize]
    source = triton.compiler.ASTSource(program, types, constants, {(n,): [["tt.divisibility", 16]] for n in aligned})
    for capability, shared_memory in SHARED_MEMORY.items():
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= shared_memory
        print(f"{program.__name__} sm_{capability}")


def launch_the_engines():
    kernels, empty = triton_kernels(), torch.empty(0, dtype=torch.bfloat16).new_empty
    cache, indices = LayerCache(empty(1, 8, 128, 16), empty(1, 8, 16, 128)), torch.empty(1, dtype=torch.int32)
    kernels.add_rms_norm(empty(1, 4096), empty(1, 4096), empty(4096), 1e-6)
    kernels.swiglu_forward(empty(1, 2 * 12288))
    decode, prefill = (StepBatch(indices, indices, indices, indices[None], indices, longest) for longest in (1, 100))
    query = kernels.rope_and_cache(empty(1, 48 * 128), empty(2, 128), 1e-6, torch.empty(1, 128), cache, decode)
    kernels.rope_and_cache(empty(1, 48 * 128), None, 1e-6, torch.empty(1, 96), cache, decode)
    kernels.paged_attention(query, cache, decode)
    kernels.paged_attention(query, cache, prefill)
    kernels.draw(empty(1, 151936), torch.empty(1), torch.empty(1, dtype=torch.float64))


def launch_the_trainers():
    kernels, floats, indices = triton_kernels(), torch.empty(1), torch.zeros(1, dtype=torch.int64)
    gate_up, qkv, prefix_kv, qk_norm = (
        torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
        for shape in ((1, 2 * 12288), (1, 8, 6, 128), (1, 8, 2, 128), (2, 128))
    )
    kernels.swiglu(gate_up).sum().backward()
    for nodes, norm, rotary_dim in ((1, None, 96), (2, qk_norm, 128)):
        tree = (torch.empty(nodes, rotary_dim), torch.full((nodes,), nodes))
        kernels.tree_attention(AttentionInputs(qkv, prefix_kv[: nodes - 1], norm, *tree, 1e-6)).sum().backward()
    kernels.sum_rows(torch.empty(8, 2048, dtype=torch.bfloat16), indices.repeat(1, 8))
    logits = torch.empty(1, 151936, dtype=torch.bfloat16)
    kernels.softmax_statistics(logits, floats)
    kernels.softmax_gradient(logits, floats, SoftmaxGradient(floats, floats, floats, indices, indices, floats))


if __name__ == "__main__":
    triton.JITFunction.run = compile_in_place_of_launch
    launch_the_engines()
    launch_the_trainers()
