"""The GPU's code. Without a GPU, Triton runs in its interpreter and the graphs' buffers are filled on the CPU."""

import importlib
import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import rl_base.kernels
from inference_server import SamplingParams
from inference_server.config import EngineConfig
from inference_server.engine import runner, sampler
from inference_server.engine.commands import Release
from inference_server.engine.engine import Engine
from inference_server.engine.graphs import Graphs
from inference_server.model.decoder import Decoder
from inference_server.model.tensor_parallel import TensorParallelGroup
from inference_server.transport.protocol import Submit
from rl_base.kernels import Kernels, triton_kernels
from rl_base.models.architecture import Architecture
from tests.support.device import DEVICE
from tests.support.engines import drain, generate, load_engine
from tests.support.kernel_cases import (
    check_draw,
    check_few_long_contexts,
    check_norm_and_swiglu,
    check_partial_rope,
    check_rope_cache_and_attention,
)
from tests.support.tiny_models import load_reference, reference_log_probs

# The interpreter computes with numpy, on lanes that are masked too.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def programs():
    """Every Triton program that is launched, by name. Those with private names are called by other programs."""
    files = Path(rl_base.kernels.__file__).parent.glob("*/*programs.py")
    modules = [importlib.import_module(f"rl_base.kernels.{file.parent.name}.{file.stem}") for file in files]
    found = (item for module in modules for item in vars(module).items())
    return {name: it for name, it in found if isinstance(it, triton.KernelInterface) and not name.startswith("_")}


@pytest.fixture(params=[torch.float32, torch.bfloat16] if DEVICE == "cuda" else [torch.float32], ids=str)
def build(request):
    torch.manual_seed(0)
    return triton_kernels(), request.param, random.Random(0)


def test_triton_norm_and_swiglu(build):
    check_norm_and_swiglu(*build, rounds=8)


def test_triton_rope_cache_and_attention(build):
    check_rope_cache_and_attention(*build, rounds=8)


def test_triton_splits_few_long_contexts(build):
    check_few_long_contexts(*build)


def test_triton_rotates_only_as_many_dimensions_as_the_table_has(build):
    check_partial_rope(*build)


def test_triton_draw(build):
    check_draw(*build, rows=10)


@pytest.mark.parametrize("kernels", [triton_kernels, Kernels] if DEVICE == "cpu" else [triton_kernels])
def test_a_whole_generation_through_padded_buckets(tiny_model, monkeypatch, kernels):
    monkeypatch.setattr("inference_server.engine.engine.choose_kernels", lambda *_: kernels())
    engine = load_engine(tiny_model("qwen3"), cuda_graphs=True)
    prompts = [list(range(key, 20 + 5 * key)) for key in range(5)]
    for key, prompt in enumerate(prompts):  # they end one by one, so the batch shrinks through the buckets
        engine.submit(Submit(key, prompt, SamplingParams(max_tokens=7 - key, seed=key)))
    results, reference = drain(engine), load_reference(tiny_model("qwen3"))
    assert sorted(engine.runner.graphs.replays.keys() & set(range(99))) == [1, 2, 4, 8]
    for key, [sample] in results.items():
        expected = reference_log_probs(reference, prompts[key], sample.token_ids)
        assert sample.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_graph_may_write_over_the_outputs_of_all_others(tiny_model, monkeypatch):
    """As in one memory pool. A step draws several times here: for over 256 rows, and for two kinds of request."""
    outputs = [torch.empty(0)]

    def capture(_, step):
        def replay():
            outputs.pop().zero_()
            outputs.append(step())
            return outputs[0]

        return replay

    def replies(graphs):
        engine = load_engine(tiny_model(), cuda_graphs=graphs, num_blocks=1024, speculation="off")
        for key in range(3):
            engine.submit(Submit(key, [key, 1], SamplingParams(max_tokens=4, seed=key, top_k=5 * (key == 2)), n=130))
        return {key: [sample.token_ids for sample in samples] for key, samples in drain(engine).items()}

    monkeypatch.setattr(Graphs, "_capture", capture)
    ours, plain = replies(graphs=True), replies(graphs=False)
    differing = sum(a != b for key in plain for a, b in zip(ours[key], plain[key], strict=True))
    assert differing <= (DEVICE == "cuda")  # a GPU rounds differently in a padded batch


def test_an_idle_cache_is_released_and_a_busy_one_is_not(tiny_model):
    engine, prompt = load_engine(tiny_model()), list(range(50))
    expected = generate(engine, prompt)
    engine.release_cache()
    assert not engine.runner._cache
    engine.submit(Submit(0, prompt, SamplingParams(max_tokens=8, seed=0)))
    engine.step()
    engine.release_cache()
    assert drain(engine)[0] == expected


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3_5"])
def test_a_cache_stays_mapped_until_more_of_it_is_written_than_may_be_kept(tiny_model, architecture):
    engine, prompt = load_engine(tiny_model(architecture)), list(range(20))
    release = Release(kept_bytes=engine.runner.sizes.bytes_of(8, 8))
    expected = generate(engine, prompt)[0].token_ids
    for samples, stays in [(1, True), (1, True), (32, False), (1, True)]:
        assert generate(engine, prompt, n=samples)[0].token_ids == expected
        engine.release(release)
        assert bool(engine.runner._cache) == stays


def test_graphs_outlive_a_released_cache_only_if_it_comes_back_in_place(tiny_model, monkeypatch):
    memory = [torch.empty(2, 2, 257, 2, 16, 16, device=DEVICE) for _ in range(2)]
    monkeypatch.setattr(runner, "returnable_empty", lambda *_, **__: memory[0].fill_(torch.nan))
    engine = load_engine(tiny_model(), cuda_graphs=True)
    expected, graphs = generate(engine, [1, 2, 3]), engine.runner.graphs
    for in_place in (True, False):
        engine.release_cache()
        assert generate(engine, [1, 2, 3]) == expected
        assert (engine.runner.graphs is graphs) == in_place
        memory.reverse()


def test_graphs_are_captured_anew_when_another_group_members_cache_has_moved(tiny_model, monkeypatch):
    memory = torch.empty(2, 2, 257, 2, 16, 16, device=DEVICE)
    monkeypatch.setattr(runner, "returnable_empty", lambda *_, **__: memory)
    engine = load_engine(tiny_model(), cuda_graphs=True)
    expected, graphs = generate(engine, [1, 2, 3]), engine.runner.graphs
    engine.release_cache()
    monkeypatch.setattr(TensorParallelGroup, "minimum", lambda *_: 0)
    assert generate(engine, [1, 2, 3]) == expected
    assert engine.runner.graphs is not graphs


class GuardlessCuda(torch.overrides.TorchFunctionMode):
    """A CPU build of torch cannot index or copy even a fake CUDA tensor, so those calls see it relabelled."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "pin_memory":
            return args[0]
        if function.__name__ == "to" and not args[0].is_cuda and args[1:2] == (torch.device("cuda", 0),):
            assert kwargs or args[0].is_floating_point(), "this copy would wait"  # RoPE's table is made at the start
            return torch.empty(args[0].shape, dtype=args[0].dtype, device=args[1])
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


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3", {"temperature": 0.7}),
        ("qwen3", {"top_k": 5, "top_p": 0.9, "return_kept_ids": True, "top_log_probs": 2}),
        ("qwen3", {"logit_bias": [(1, 2.0)]}),
        ("qwen3_moe", {}),
        ("glm4_moe", {}),
        ("qwen3_5", {}),
        ("gemma3", {}),
    ],
)
def test_a_whole_step_stays_on_its_device_and_waits_for_it_once(
    tiny_model, monkeypatch, architecture, settings, graphs
):
    """Fake tensors refuse both a tensor on the wrong device and reading a value. Only `Download.wait` may."""
    launches, device, events = MagicMock(), torch.device("cuda", 0), []

    class FakeDownload:
        def __init__(self, tensor):
            assert tensor.device == device
            self.shape, self.number = tuple(tensor.shape), events.count("launch")
            events.append("launch")

        def wait(self):
            events.append(self.number)
            return np.ones(self.shape, np.int32)

    monkeypatch.setattr(type(programs()["swiglu"]), "__getitem__", lambda *_: launches)
    monkeypatch.setattr(runner, "free_memory", lambda _: 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(runner, "_suits_graphs", lambda _: graphs)
    monkeypatch.setattr(runner, "Graphs", lambda _: Graphs(torch.device("cpu")))
    monkeypatch.setattr(sampler, "Download", FakeDownload)
    shape = Architecture.read(tiny_model(architecture))
    with FakeTensorMode(allow_non_fake_inputs=True), GuardlessCuda():
        engine = Engine(Decoder(shape, triton_kernels(), torch.bfloat16, device), EngineConfig(speculation="off"))
        engine.submit(Submit(0, [1, 2, 3], SamplingParams(max_tokens=4, **settings), n=3))
        engine.submit(Submit(1, [4, 5], SamplingParams(max_tokens=4)))
        assert [len(samples) for samples in drain(engine).values()] == [3, 1]
    assert events == ["launch", "launch", 0, "launch", 1, "launch", 2, 3]
    arguments = [argument for call in launches.call_args_list for argument in call.args]
    assert {tensor.device for tensor in filter(torch.is_tensor, arguments)} == {device}


def test_the_triton_programs_compile_for_sm_80_and_sm_90_without_spills():
    command = [sys.executable, "-m", "tests.support.compile_triton"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    builds = [SimpleNamespace(**json.loads(line)) for line in result.stdout.splitlines()]
    assert {(it.name, it.target) for it in builds} == {(name, target) for name in programs() for target in (80, 90)}
    assert [it for it in builds if it.spilled_bytes or it.registers > 255] == []
    decode, mixed, _, _ = attention = [it for it in builds if it.name == "paged_attention"]
    assert all(len(it.buffers) >= 2 and min(it.buffers) >= 2 for it in attention)  # for keys, and for values
    assert math.prod(decode.grid) == 264  # for one sequence
    assert mixed.grid == [512 + 8192 // 16, 8, 1]  # for 512 decodes and a prefill of 8192 tokens
