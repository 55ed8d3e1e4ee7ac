# Qwen3-30B-A3B on 8 hosts with 8 GPUs of 80 GB each. Its memory is computed, not measured; it has not been run.
model: Qwen/Qwen3-30B-A3B
output_dir: runs/qwen3-30b
device: cuda
steps: 500

environments:
  - type: countdown
    operands: 4
    max_number: 100

rollout: {prompts_per_step: 128, group_size: 16, max_tokens: 4096}
grpo: {algorithm: dapo}
optimizer: {lr: 1e-6, warmup_steps: 10}
parallel: {tensor: 2, data: 32, expert: 4}
trainer: {recompute: true}
inference: {tensor: 4}
eval: {every: 20, prompts: 256}
