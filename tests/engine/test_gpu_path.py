"""The GPU's code. Without a GPU, Triton runs in its interpreter and the graphs' buffers are filled on the CPU."""

import os
import random
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from inference_server import SamplingParams
from inference_server.config import EngineConfig
from inference_server.engine import runner
from inference_server.engine.scheduler import Chunk, Plan
from inference_server.engine.sequence import Sequence
from inference_server.kernels import cuda
from inference_server.kernels.reference import Kernels
from inference_server.model.architecture import Architecture
from inference_server.model.decoder import Decoder
from inference_server.transport.protocol import Submit
from tests.support.engines import drain, generate, load_engine
from tests.support.kernel_cases import assert_close, random_step
from tests.support.tiny_models import load_reference, reference_log_probs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16] if DEVICE == "cuda" else [torch.float32])
def test_triton_attention_matches_the_reference(dtype):
    rng = random.Random(0)
    for _ in range(12):
        step = random_step(rng, dtype, DEVICE)
        assert_close(step.run(cuda.TritonKernels())[-1], step.run(Kernels())[-1])


@pytest.mark.parametrize("kernels", [cuda.TritonKernels, Kernels] if DEVICE == "cpu" else [cuda.TritonKernels])
def test_a_whole_generation_through_padded_buckets(tiny_model, monkeypatch, kernels):
    monkeypatch.setattr("inference_server.engine.engine.choose_kernels", lambda *_: kernels())
    engine = load_engine(tiny_model("qwen3"), device=DEVICE, cuda_graphs=True)
    prompts = [list(range(key, 20 + 5 * key)) for key in range(5)]
    for key, prompt in enumerate(prompts):  # they end one by one, so the batch shrinks through the buckets
        engine.submit(Submit(key, prompt, SamplingParams(max_tokens=7 - key, seed=key)))
    results, reference = drain(engine), load_reference(tiny_model("qwen3"))
    assert sorted(engine.runner._graphs._replays) == [1, 2, 4, 8]
    for key, [sample] in results.items():
        expected = reference_log_probs(reference, prompts[key], sample.token_ids)
        assert sample.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_idle_cache_is_released_and_a_busy_one_is_not(tiny_model):
    engine, prompt = load_engine(tiny_model(), device=DEVICE), list(range(50))
    expected = generate(engine, prompt)
    engine.release_cache()
    assert not engine.runner._cache
    engine.submit(Submit(0, prompt, SamplingParams(max_tokens=8, seed=0)))
    engine.step()
    engine.release_cache()
    assert drain(engine)[0] == expected


class GuardlessCuda(torch.overrides.TorchFunctionMode):
    """A CPU build of torch cannot index or copy even a fake CUDA tensor, so those calls see it relabelled."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in ("__getitem__", "__setitem__", "contiguous", "copy_"):
            return function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        [device] = {tensor.device for tensor in tensors}
        for tensor in tensors:
            tensor.fake_device = torch.device("cpu")
        result = function(*args, **(kwargs or {}))
        for tensor in tensors if result is None else [*tensors, result]:
            tensor.fake_device = device
        return result


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe"])
def test_a_step_stays_on_its_device_and_never_waits_for_it(tiny_model, monkeypatch, architecture):
    """Fake tensors refuse both a tensor on the wrong device and reading a value."""
    launches, device = MagicMock(), torch.device("cuda", 0)
    monkeypatch.setattr(cuda, "paged_attention", launches)
    monkeypatch.setattr(runner, "free_memory", lambda _: 2**30)
    sequence = Sequence(Submit(0, [1, 2, 3], SamplingParams()), 0, [1, 2, 3], blocks=[1])
    shape = Architecture.read(tiny_model(architecture))
    with FakeTensorMode(allow_non_fake_inputs=True), GuardlessCuda():
        model = Decoder(shape, cuda.TritonKernels(), torch.bfloat16, device)
        plan = Plan([Chunk(sequence, 2, 3)], copies=[(0, 1)])
        logits = model.logits(runner.Runner(model, EngineConfig(cuda_graphs=False)).run(plan))
        drawn = model.kernels.draw(logits, torch.ones(1, device=device), torch.rand(1, device=device).double())
    arguments = launches.__getitem__.return_value.call_args.args
    assert {tensor.device for tensor in (*drawn, *arguments[:7])} == {device}


COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from inference_server.kernels.cuda import attention_constants, paged_attention
from inference_server.kernels.layout import LayerCache

for capability, shared_memory in ((80, 163 * 1024), (90, 227 * 1024)):
    for longest_chunk in (1, 100):
        blocks = torch.empty(1, 8, 16, 128, dtype=torch.bfloat16)
        constants = attention_constants(blocks.new_empty(1, 32, 128), LayerCache(blocks, blocks), longest_chunk)
        types = ["*bf16"] * 4 + ["*i32"] * 3 + ["i32", "fp32"] + ["constexpr"] * len(constants)
        source = triton.compiler.ASTSource(paged_attention, dict(zip(paged_attention.arg_names, types)), constants)
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert kernel.asm["cubin"] and kernel.metadata.shared <= shared_memory
"""


def test_the_triton_kernel_compiles_for_sm_80_and_sm_90():
    result = subprocess.run(
        [sys.executable, "-c", COMPILE], env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
