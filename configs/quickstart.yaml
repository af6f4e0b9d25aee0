# GRPO on small addition problems, sized for a laptop's CPU. `make demo` runs this config.
run_dir: runs/quickstart
seed: 0
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 256
  max_response_tokens: 16
tasks:
  path: sums/train.jsonl
  eval_path: sums/eval.jsonl
explorer:
  reward: math
  group_size: 8
  temperature: 1.0
  truncated_reward: 0.0  # A truncated response gets a reward of 0.
operators:
  - mask_response_truncated  # A truncated response lowers its group's baseline, but is masked out of the loss.
trainer:
  algorithm: grpo
  steps: 30
  groups_per_step: 4
  learning_rate: 3.0e-6
  save_every: 10
