"""Every workaround for Megatron-core, with its reason. Checked on 0.16.1 and 0.21."""

import contextlib
import importlib
import logging
import math
import queue
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megatron_rl.kernels import choose_kernels

_USED_MODULES = (
    "dist_checkpointing.strategies.fully_parallel",
    "dist_checkpointing.strategies.torch",
    "distributed",
    "models.gpt.gpt_layer_specs",
    "optimizer",
    "optimizer_param_scheduler",
    "pipeline_parallel.schedules",
    "transformer.moe.token_dispatcher",
)


def import_megatron() -> None:
    """Loads all that we use up front, since `run_on_cpu` can only reach modules that are loaded."""
    # Megatron warns of each optional library that is absent, and of its own deprecated defaults.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"megatron_rl\.backend\.")
    for category in (FutureWarning, UserWarning):  # about how Megatron calls torch
        warnings.filterwarnings("ignore", category=category, module=r"torch\.distributed\.")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # 0.21 imports it, and it looks for CUDA
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _USED_MODULES:
            importlib.import_module(f"megatron.core.{name}")
    _keep_adam_step_out_of_shards()
    _accumulate_gradients_without_apex()
    _clip_gradients_in_place()
    _write_checkpoints_in_this_process()


def run_on_cpu() -> None:
    """Megatron assumes CUDA. Its modules get a `torch` of their own in which the CPU answers to that name.

    The real `torch` stays truthful: patching its factories would break meta tensors for everyone else.
    """
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    cuda = _Proxy(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=_nothing,
        get_rng_state=_no_rng_state,
        is_current_stream_capturing=lambda: False,
        Stream=_NoStream,
        current_stream=_NoStream,
        stream=contextlib.nullcontext,
    )
    factories = {name: _cuda_means_cpu(getattr(torch, name)) for name in ("zeros", "ones", "empty", "tensor")}
    distributed = _Proxy(torch.distributed, all_gather=_gather_uneven, reduce_scatter=_reduce_scatter_uneven)
    proxy = _Proxy(torch, cuda=cuda, distributed=distributed, matmul=_matmul, **factories)
    patched = [
        m for name, m in sys.modules.items() if name.startswith("megatron.core") and vars(m).get("torch") is torch
    ]
    if not patched:
        return
    for module in patched:
        vars(module)["torch"] = proxy
    random._get_cuda_rng_state, random._set_cuda_rng_state = _no_rng_state, _nothing
    token_dispatcher.maybe_move_tensor_to_cpu = _as_if_moved

    # Methods cannot be replaced module by module, so these look at who is calling.
    _answer_megatron_with("cuda", lambda tensor, *_, **__: tensor)
    _answer_megatron_with("type", _cuda_type_name)
    _answer_megatron_with("matmul", _matmul)


@contextlib.contextmanager
def one_group_for_the_same_ranks() -> Iterator[None]:
    """Megatron makes some 25 groups. Under gloo each has a thread that wakes every 10 ms and holds up the kernels."""
    from megatron.core import parallel_state

    create, groups = parallel_state.create_group, {}

    def create_once(ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        if tuple(ranks) not in groups:
            groups[tuple(ranks)] = create(ranks, *args, **kwargs)
        return groups[tuple(ranks)]

    parallel_state.create_group = create_once
    try:
        yield
    finally:
        parallel_state.create_group = create


def step_unless_non_finite(optimizer: Any) -> float:
    """Returns the gradient's norm. Megatron skips a step for non-finite gradients only under fp16 loss scaling."""
    measure = optimizer.get_grad_norm

    def measure_or_refuse() -> float:
        if not math.isfinite(norm := float(measure())):
            raise FloatingPointError
        return norm

    optimizer.get_grad_norm = measure_or_refuse
    try:
        return float(optimizer.step()[1])
    except FloatingPointError:
        return math.nan
    finally:
        del optimizer.get_grad_norm


def prepare_adam(optimizer: Any, steps: int) -> None:
    """Call after building and after loading. Megatron uses torch's AdamW where Apex and TE are absent.

    Checkpoints need its state to exist before the first step. A load hands all parameters one shared `step`
    tensor, which each would then advance. And Megatron never asks for the fused implementation.
    """
    for wrapped in optimizer.chained_optimizers:
        adam = wrapped.optimizer
        for group in adam.param_groups:
            if not isinstance(adam, torch.optim.AdamW):
                group["step"] = steps
                continue
            group["fused"] = True
            for parameter in group["params"]:
                state = adam.state[parameter]
                state["step"] = torch.tensor(float(steps), device=parameter.device)
                for moment in {"exp_avg", "exp_avg_sq"} - state.keys():
                    state[moment] = torch.zeros_like(parameter)


def optimizer_tensors(optimizer: Any, model_state: Any, metadata: dict[str, Any], is_loading: bool) -> Any:
    """Moments and master weights under keys that no layout changes, and a function to call once they are filled.

    Megatron's own state has another form with the distributed optimizer than without, and a third with experts.
    """
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedBase

    metadata = metadata | {
        "distrib_optim_sharding_type": "fully_reshardable",
        "distrib_optim_fully_reshardable_mem_efficient": True,
    }
    parts = optimizer.chained_optimizers
    states = [part.sharded_state_dict(model_state, is_loading, metadata=metadata) for part in parts]
    tensors = []
    for tensor in nested_values(states):
        if isinstance(tensor, ShardedBase):
            tensor.key = tensor.key.replace("optimizer.state.param.", "optimizer.state.fp32_param.")
            if optimizer.config.bf16 or ".fp32_param." not in tensor.key:  # in fp32 the model is its own master
                tensors.append(tensor)

    def adopt() -> None:
        for part, state in zip(parts, states, strict=True):
            if "param_state" in state:  # the distributed optimizer's are copies; the others' are the real ones
                whole = dict_list_map_outplace(lambda tensor: tensor.data, state["param_state"])
                part.load_parameter_state_from_fully_reshardable(whole)

    return tensors, adopt


def _keep_adam_step_out_of_shards() -> None:
    """The distributed optimizer slices all Adam state like its parameter, but torch's `step` is a scalar."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    all_state = DistributedOptimizer._get_main_param_and_optimizer_states

    def read(optimizer: Any, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        state = all_state(optimizer, parameter)
        state.pop("step", None)
        return state

    def write(optimizer: Any, parameter: torch.Tensor, loaded: dict[str, torch.Tensor]) -> None:
        for name, tensor in read(optimizer, parameter).items():
            if name != "param" or optimizer.config.bf16:  # in fp32 that is the model itself, and was not read
                tensor.detach().copy_(loaded[name])

    DistributedOptimizer._get_main_param_and_optimizer_states = read
    DistributedOptimizer._set_main_param_and_optimizer_states = write


def _accumulate_gradients_without_apex() -> None:
    """Adding a weight's gradient straight into the fp32 buffer saves a pass, but Megatron needs Apex for it."""
    from megatron.core.tensor_parallel import layers

    if not layers._grad_accum_fusion_available:
        layers._grad_accum_fusion_available = True
        layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)


def _add_weight_gradient(inputs: torch.Tensor, of_outputs: torch.Tensor, total: torch.Tensor) -> None:
    choose_kernels(inputs.device, inputs.dtype).add_product(total, of_outputs.T, inputs)


def _matmul(a: torch.Tensor, b: torch.Tensor, **options: Any) -> torch.Tensor:
    """Megatron's linear layers multiply within their own forward and backward functions, where ours may stand in."""
    if options or torch.is_grad_enabled() or a.dim() < 2 or b.dim() != 2:
        return torch.matmul(a, b, **options)
    return choose_kernels(a.device, a.dtype).matmul(a, b)


def _clip_gradients_in_place() -> None:
    """Without Apex or TE, Megatron scales each gradient into a copy and back."""
    from megatron.core import utils
    from megatron.core.optimizer import clip_grads

    if clip_grads.multi_tensor_scale_impl is utils.local_multi_tensor_scale:
        clip_grads.multi_tensor_scale_impl = lambda _, __, tensors, scale: torch._foreach_mul_(tensors[0], scale)


def _write_checkpoints_in_this_process() -> None:
    """Even a blocking save forks writers, waits for ever if one dies, and leaves a manager process behind."""
    try:
        from megatron.core.dist_checkpointing.strategies import filesystem_async
    except ImportError:  # 0.21 has no such writer
        return

    writer, results = filesystem_async.FileSystemWriterAsync, queue.Queue[Any]()

    def write_all(transforms: list[Any], use_msc: bool, rank: int, buckets: list[Any], _: Any) -> None:
        written, pending = queue.Queue[Any](), queue.Queue[int]()
        for index, bucket in enumerate(buckets):
            pending.put(index)
            writer.write_preloaded_data(transforms, index, bucket, written, pending, use_fsync=False)
        outcomes = dict(written.get() for _ in buckets)
        results.put(next((error for error in outcomes.values() if isinstance(error, Exception)), outcomes))

    filesystem_async._get_write_results_queue = lambda: results
    filesystem_async._process_memory = lambda: 0  # for a debug line, through psutil, which it does not declare
    writer.write_preloaded_data_multiproc = staticmethod(write_all)


class _Proxy(types.ModuleType):
    def __init__(self, module: types.ModuleType, **replacements: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replacements, __getattr__=lambda name: getattr(module, name))


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _NoStream:
    __init__ = wait_stream = synchronize = _nothing

    def record_event(self) -> "_NoStream":
        return self


def _gather_uneven(parts: list[torch.Tensor], own: torch.Tensor, group: Any = None, **options: Any) -> Any:
    """Experts under tensor parallelism exchange parts of different sizes, which NCCL can and gloo cannot."""
    if len({part.shape for part in parts}) == 1:
        return torch.distributed.all_gather(parts, own, group, **options)
    parts[group.rank()].copy_(own)
    for rank, part in enumerate(parts):
        torch.distributed.broadcast(part, group=group, group_src=rank)
    return None


def _reduce_scatter_uneven(own: torch.Tensor, parts: list[torch.Tensor], group: Any) -> None:
    torch.distributed.all_reduce(total := torch.cat(parts), group=group)
    own.copy_(total.split([len(part) for part in parts])[group.rank()])


def _as_if_moved(tensor: Any, as_numpy: bool = False, **_: Any) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _no_rng_state(*_: Any, **__: Any) -> torch.Tensor:
    """Nothing here draws from the CUDA generator: there is no dropout, and weights come from files."""
    return torch.zeros(1, dtype=torch.uint8)


def _cuda_means_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if str(device).startswith("cuda") else device, **kwargs)

    return create


def _cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = tensor.type(*args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _answer_megatron_with(method: str, answer: Callable[..., Any]) -> None:
    original = getattr(torch.Tensor, method)

    def dispatch(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.core"):
            return answer(tensor, *args, **kwargs)
        return original(tensor, *args, **kwargs)

    setattr(torch.Tensor, method, dispatch)
