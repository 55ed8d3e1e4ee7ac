"""The one table of Megatron RL's flags. A flag that is not in it is refused."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flag:
    kind: type  # bool for a switch
    sets: str = ""  # our key, which takes the value as it is
    feeds: str = ""  # our keys, which `translate` works out from several flags
    default: Any = None  # Megatron's
    only: tuple[Any, ...] = ()  # the values that are implemented
    idle: str = ""  # why it has no effect
    refused: str = ""  # why
    shapes_model: bool = False  # though it has no key of ours, so a checkpoint's value has to be checked


def _idle(reason: str, switches: str = "", valued: str = "") -> dict[str, Flag]:
    kinds = dict.fromkeys(switches.split(), bool) | dict.fromkeys(valued.split(), str)
    return {name: Flag(kind, idle=reason) for name, kind in kinds.items()}


def _refused(reason: str, switches: str = "", valued: str = "", shapes_model: bool = False) -> dict[str, Flag]:
    flags = _idle(reason, switches, valued)
    return {name: Flag(flag.kind, refused=reason, shapes_model=shapes_model) for name, flag in flags.items()}


FLAGS: dict[str, Flag] = {
    # The model
    "num-layers": Flag(int, "architecture.num_hidden_layers"),
    "hidden-size": Flag(int, "architecture.hidden_size"),
    "ffn-hidden-size": Flag(int, "architecture.intermediate_size"),
    "num-attention-heads": Flag(int, "architecture.num_attention_heads"),
    "kv-channels": Flag(int, "architecture.head_dim"),
    "max-position-embeddings": Flag(int, "architecture.max_position_embeddings"),
    "vocab-size": Flag(int, "architecture.vocab_size"),
    "norm-epsilon": Flag(float, "architecture.rms_norm_eps", default=1e-5),
    "rotary-base": Flag(float, "architecture.rope_theta", default=10000.0),
    "init-method-std": Flag(float, "architecture.initializer_range", default=0.02),
    "num-experts": Flag(int, "architecture.num_experts"),
    "moe-router-topk": Flag(int, feeds="architecture.num_experts_per_tok", default=2),
    "moe-ffn-hidden-size": Flag(int, feeds="architecture.moe_intermediate_size"),
    "moe-router-pre-softmax": Flag(bool, feeds="architecture.norm_topk_prob"),
    "group-query-attention": Flag(bool, feeds="architecture.num_key_value_heads"),
    "num-query-groups": Flag(int, feeds="architecture.num_key_value_heads", default=1),
    "untie-embeddings-and-output-weights": Flag(bool, feeds="architecture.tie_word_embeddings"),
    "qk-layernorm": Flag(bool, feeds="architecture.model_type"),
    "add-qkv-bias": Flag(bool, feeds="architecture.model_type"),
    "use-rope-scaling": Flag(bool, feeds="architecture.rope_scaling"),
    "rope-scaling-factor": Flag(float, feeds="architecture.rope_scaling", default=8.0),
    "swiglu": Flag(bool, feeds="architecture"),
    "disable-bias-linear": Flag(bool, feeds="architecture"),
    "use-rotary-position-embeddings": Flag(bool, feeds="architecture"),
    "position-embedding-type": Flag(str, feeds="architecture", only=("rope",)),
    "normalization": Flag(str, feeds="architecture", only=("RMSNorm",)),
    "rotary-percent": Flag(float, only=(1.0,), shapes_model=True),
    "attention-dropout": Flag(float, only=(0.0,)),
    "hidden-dropout": Flag(float, only=(0.0,)),
    "moe-aux-loss-coeff": Flag(float, only=(0.0,)),
    "moe-router-load-balancing-type": Flag(str, only=("none",)),
    "moe-router-score-function": Flag(str, only=("softmax",), shapes_model=True),
    "moe-layer-freq": Flag(int, only=(1,), shapes_model=True),
    "attention-softmax-in-fp32": Flag(bool, only=(True,)),
    "tokenizer-type": Flag(str, only=("HuggingFaceTokenizer",)),
    "tokenizer-model": Flag(str, feeds="model"),
    "trust-remote-code": Flag(bool, "inference.trust_remote_code"),
    "bf16": Flag(bool, feeds="precision"),
    "seed": Flag(int, "seed", default=1234),
    # Checkpoints
    "load": Flag(str, feeds="load"),
    "pretrained-checkpoint": Flag(str, feeds="load"),
    "finetune": Flag(bool, feeds="load"),
    "no-load-optim": Flag(bool, feeds="load"),
    "use-checkpoint-args": Flag(bool, feeds="architecture"),
    "ckpt-format": Flag(str, only=("torch_dist",)),
    "save": Flag(str, "output_dir"),
    "save-interval": Flag(int, feeds="checkpoint.every"),
    # The optimizer
    "optimizer": Flag(str, only=("adam",)),
    "lr": Flag(float, "optimizer.lr"),
    "min-lr": Flag(float, "optimizer.min_lr"),
    "adam-beta1": Flag(float, "optimizer.beta1"),
    "adam-beta2": Flag(float, "optimizer.beta2"),
    "adam-eps": Flag(float, "optimizer.eps"),
    "weight-decay": Flag(float, "optimizer.weight_decay", default=0.01),
    "clip-grad": Flag(float, "optimizer.clip_grad"),
    "lr-decay-style": Flag(str, "optimizer.schedule", default="linear"),
    "lr-warmup-iters": Flag(int, feeds="optimizer.warmup_steps"),
    "lr-warmup-samples": Flag(int, feeds="optimizer.warmup_steps"),
    "lr-decay-iters": Flag(int, feeds="optimizer.decay_steps"),
    "lr-decay-samples": Flag(int, feeds="optimizer.decay_steps"),
    "train-iters": Flag(int, feeds="steps, optimizer.decay_steps"),
    "train-samples": Flag(int, feeds="steps, optimizer.decay_steps"),
    "exit-interval": Flag(int, feeds="steps"),
    # GRPO
    "perform-rl-step": Flag(bool, only=(True,)),
    "grpo-prompts-per-step": Flag(int, "rollout.prompts_per_step", default=32),
    "grpo-group-size": Flag(int, "rollout.group_size", default=2),
    "grpo-iterations": Flag(int, "grpo.iterations", default=2),
    "grpo-clamp-eps-lower": Flag(float, "grpo.clip_low", default=0.01),
    "grpo-clamp-eps-upper": Flag(float, "grpo.clip_high", default=0.01),
    "grpo-kl-beta": Flag(float, "grpo.kl_beta", default=0.001),
    "grpo-entropy-term-weight": Flag(float, "grpo.entropy_weight"),
    "grpo-filter-groups-with-same-reward": Flag(bool, feeds="grpo.refills"),
    "global-batch-size": Flag(int, feeds="grpo.mini_batches"),
    "calculate-per-token-loss": Flag(bool, feeds="grpo.loss_mean"),
    "micro-batch-size": Flag(int, feeds="grpo.loss_mean", default=1),
    "rl-use-sequence-packing": Flag(bool, feeds="grpo.loss_mean"),
    "rl-inference-logprobs-is-correction": Flag(bool, feeds="grpo.importance"),
    "rl-importance-sampling-truncation-coef": Flag(float, feeds="grpo.importance_cap"),
    # Rollouts
    "langrl-env-config": Flag(str, feeds="environments"),
    "seq-length": Flag(int, feeds="rollout.max_tokens, inference.max_context"),
    "inference-max-seq-length": Flag(int, feeds="rollout.max_tokens, inference.max_context"),
    "rl-default-temperature": Flag(float, "rollout.temperature"),
    "rl-default-top-p": Flag(float, feeds="rollout.top_p"),
    "rl-default-top-k": Flag(int, feeds="rollout.top_k", default=-1),
    "rl-partial-rollouts": Flag(bool, feeds="rollout.partial"),
    "rl-generation-lag": Flag(float, feeds="rollout.lag"),
    "rl-max-inflight-requests": Flag(int, feeds="rollout.lag"),
    "rl-kv-cache-management-mode": Flag(str, feeds="rollout.partial_kv", only=("persist", "offload", "recompute")),
    "rl-submission-granularity": Flag(str, only=("B",)),
    "rl-consumption-granularity": Flag(str, only=("B",)),
    "rl-skip-bos-token": Flag(bool, only=(True,)),  # the chat template alone decides
    "num-speculative-tokens": Flag(int, only=(0,)),
    "eval-interval": Flag(int, feeds="eval.every"),
    "rl-prompts-per-eval": Flag(int, "eval.prompts", default=32),
    # Layout and memory
    "tensor-model-parallel-size": Flag(int, "parallel.tensor", default=1),
    "pipeline-model-parallel-size": Flag(int, "parallel.pipeline", default=1),
    "expert-model-parallel-size": Flag(int, "parallel.expert"),
    "sequence-parallel": Flag(bool, "parallel.sequence"),
    "context-parallel-size": Flag(int, only=(1,)),
    "recompute-granularity": Flag(str, feeds="trainer.recompute", only=("full", "selective")),
    "recompute-activations": Flag(bool, "trainer.recompute"),
    "rl-inference-tensor-model-parallel-size": Flag(int, "inference.tensor"),
    "rl-offload-optimizer-during-inference": Flag(bool, "trainer.offload_optimizer"),
    "rl-verify-model-weights-swap": Flag(bool, "trainer.verify_handoff"),
    "inference-dynamic-batching-block-size": Flag(int, "inference.block_size"),
    "inference-dynamic-batching-max-tokens": Flag(int, "inference.batch_tokens"),
    # Logs
    "tensorboard-dir": Flag(str, "tensorboard"),
    "wandb-project": Flag(str, "wandb.project"),
    "wandb-entity": Flag(str, "wandb.entity"),
    "wandb-exp-name": Flag(str, "wandb.name"),
    **_idle(
        "every step is logged, with one set of metrics",
        switches="""log-memory-to-tensorboard log-num-zeros-in-grad log-validation-ppl-to-tensorboard log-progress
            log-timers-to-tensorboard log-throughput log-params-norm rl-profile""",
        valued="""timing-log-option timing-log-level straggler-minmax-count tensorboard-log-interval log-interval
            inference-logging-step-interval rl-profile-dir wandb-save-dir""",
    ),
    **_idle(
        "an engine is split by tensor only, and a layout changes no result",
        valued="""rl-inference-pipeline-model-parallel-size rl-inference-expert-model-parallel-size
            rl-inference-expert-tensor-model-parallel-size expert-tensor-parallel-size""",
    ),
    **_idle("weights travel through shared memory or CUDA IPC", valued="refit-method"),
    **_idle(
        "the engine sizes and frees its own memory; see inference.memory_share",
        switches="rl-offload-inference-model-weights-when-idle",
        valued="""inference-dynamic-batching-unified-memory-level inference-dynamic-batching-buffer-size-gb
            inference-dynamic-batching-max-requests rl-inference-model-unified-memory-level
            empty-unused-memory-level""",
    ),
    **_idle(
        "the engine captures its own graphs; see inference.cuda_graphs",
        switches="rl-persist-cuda-graphs rl-training-cuda-graphs",
        valued="cuda-graph-impl inference-dynamic-batching-num-cuda-graphs",
    ),
    **_idle(
        "micro-batches are prefix trees, and the loss does not depend on them",
        switches="no-create-attention-mask-in-dataloader",
        valued="rl-sequence-packing-algo rl-sequence-packing-max-sequences-per-bin",
    ),
    **_idle(
        "it chooses among ways to compute the same thing",
        switches="""use-mcore-models no-masked-softmax-fusion no-rope-fusion no-gradient-accumulation-fusion
            use-flash-attn use-distributed-optimizer overlap-grad-reduce overlap-param-gather moe-grouped-gemm
            moe-permute-fusion accumulate-allreduce-grads-in-fp32 deterministic-mode""",
        valued="""transformer-impl attention-backend distributed-backend distributed-timeout-minutes recompute-method
            recompute-num-layers moe-token-dispatcher-type""",
    ),
    **_idle(
        "--vocab-size sets the size, and a layout pads it with rows that are never sampled",
        valued="make-vocab-size-divisible-by",
    ),
    **_idle("a missing or misshapen weight is always an error", valued="dist-ckpt-strictness"),
    **_idle("randomness derives from the seed, and has no state", switches="no-load-rng no-save-rng"),
    **_idle(
        "checkpoints hold the groups that are not yet trained",
        switches="rl-durable-rollout-bank",
        valued="rl-rollout-bank-dir rl-rollout-bank-max-bytes",
    ),
    **_refused(
        "it is not implemented, and would change the model",
        switches="""rotary-interleaved apply-layernorm-1p squared-relu multi-latent-attention
            moe-router-enable-expert-bias""",
        valued="""window-size rotary-seq-len-interpolation-factor moe-shared-expert-intermediate-size
            moe-router-topk-scaling-factor moe-router-num-groups mtp-num-layers""",
        shapes_model=True,
    ),
    **_refused("there is no loss scaling; use --bf16", switches="fp16", valued="fp8-format loss-scale"),
    **_refused("set inference.tool_parser and inference.reasoning_parser instead", valued="rl-inference-parsers"),
    **_refused(
        "log-probabilities are always those of the distribution sampled from",
        valued="inference-dynamic-batching-logprobs-mode",
    ),
}
