# Paths to inputs are relative to this file. run_dir is relative to the folder that you run from.
run_dir: RUN_DIR
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 256
  max_response_tokens: 16  # This is enough for a sum. Raise it for your own tasks: truncated responses are not scored.
tasks:
  path: train.jsonl
  eval_path: eval.jsonl
explorer:
  reward: my_reward.py:reward
  group_size: 8
  truncated_reward: 0.0  # A truncated response gets a reward of 0. With null, it gets no reward at all.
operators:
  - mask_response_truncated
  - {name: my_operators.py:drop_short, characters: 1}
trainer:
  algorithm: grpo
  steps: 30
  groups_per_step: 4
  learning_rate: 3.0e-6
  save_every: 10
