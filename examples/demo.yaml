# SmolLM2-135M learns to answer small sums, such as "What is 47 + 11?". `make demo` runs this.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo
seed: 0
steps: 12

environments:
  - name: sums
    type: arithmetic

rollout: {prompts_per_step: 8, group_size: 8, max_tokens: 24}
optimizer: {lr: 2e-5}
eval: {every: 0, prompts: 100}
checkpoint: {every: 0}
