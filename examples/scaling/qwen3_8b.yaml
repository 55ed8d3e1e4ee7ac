# Qwen3-8B on one host with 8 GPUs of 80 GB. Its memory is computed, not measured; it has not been run.
model: Qwen/Qwen3-8B
output_dir: runs/qwen3-8b
device: cuda
steps: 500

environments:
  - type: countdown
    operands: 4
    max_number: 100

rollout: {prompts_per_step: 64, group_size: 16, max_tokens: 4096}
grpo: {algorithm: dapo}
optimizer: {lr: 1e-6, warmup_steps: 10}
parallel: {tensor: 2, data: 4, sequence: true}
inference: {tensor: 1}
eval: {every: 20, prompts: 256}
