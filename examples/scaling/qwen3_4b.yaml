# Qwen3-4B on one GPU of 80 GB. Its memory is computed, not measured; it has not been run.
model: Qwen/Qwen3-4B
output_dir: runs/qwen3-4b
device: cuda
steps: 500

environments:
  - type: countdown
    operands: 4
    max_number: 100

rollout: {prompts_per_step: 16, group_size: 8, max_tokens: 8192}
grpo: {algorithm: dapo}
optimizer: {lr: 1e-6, warmup_steps: 10}
trainer: {recompute: true, offload_optimizer: true}
eval: {every: 20, prompts: 256}
