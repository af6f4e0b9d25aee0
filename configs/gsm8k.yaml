# GRPO on GSM8K, sized for one 80 GB GPU. It needs the `datasets` extra.
# `tasks.path` and `tasks.eval_path` may name local files instead.
run_dir: runs/gsm8k
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
  max_model_len: 1024
  max_response_tokens: 512
tasks:
  path: {name: huggingface, path: openai/gsm8k, subset: main, split: train}
  eval_path: {name: huggingface, path: openai/gsm8k, subset: main, split: test}
  shuffle: true
explorer:
  workflow:
    name: single_turn
    system_prompt: Work the problem out step by step, and put the final number in \boxed{}.
  reward: math
  group_size: 8
  truncated_reward: 0.0
operators:
  - mask_response_truncated
evaluation: {every: 50, temperature: 0}
trainer:
  algorithm: grpo
  steps: 200
  groups_per_step: 32
  learning_rate: 1.0e-6
