# The same gate in Megatron RL's form: a model given by flags, from random weights, on Countdown.
# TEST_FILES names a folder with tokenizer/ and countdown.jsonl.
ENV_VARS:
  GROUP_SIZE: 4
MODE: rl
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 64
  --ffn-hidden-size: 96
  --num-attention-heads: 4
  --group-query-attention: true
  --num-query-groups: 2
  --max-position-embeddings: 512
  --qk-layernorm: true
  --normalization: RMSNorm
  --position-embedding-type: rope
  --swiglu: true
  --disable-bias-linear: true
  --tokenizer-model: ${TEST_FILES}/tokenizer
  --seq-length: 256
  --langrl-env-config: env_config.yaml
  --grpo-prompts-per-step: 2
  --grpo-group-size: ${GROUP_SIZE}
  --global-batch-size: 4
  --grpo-iterations: 1
  --grpo-entropy-term-weight: 0.1
  --lr: 1e-3
  --train-iters: 6
  --refit-method: gloo
