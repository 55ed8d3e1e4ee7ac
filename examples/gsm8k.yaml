# Grade-school word problems. Reading from the hub needs `pip install '.[data]'`.
# For a file of your own: python train_rl.py examples/gsm8k.yaml environments.0.train=/path/to/train.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/gsm8k
steps: 50

environments:
  - type: gsm8k
    train: hf:openai/gsm8k:main
    holdout: 64             # for the official test set, replace this with `eval: hf:openai/gsm8k:main`

rollout: {prompts_per_step: 8, group_size: 8, max_tokens: 256}
optimizer: {lr: 5e-6}
eval: {every: 10}
