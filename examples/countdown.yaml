# Reach a target from given numbers. The tasks are generated. Sized for a GPU.
model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/countdown
steps: 200

environments:
  - type: countdown
    operands: 3
    max_number: 50

rollout: {prompts_per_step: 32, group_size: 8, max_tokens: 512}
optimizer: {lr: 1e-6}
eval: {every: 20, prompts: 256}
