# A small model learns to write short Python functions, which are tested in a sandbox. It needs Linux and bubblewrap.
run_dir: runs/code
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 256
  max_response_tokens: 48
tasks:
  path: {name: functions.py:tasks, count: 600}
  eval_path: {name: functions.py:tasks, count: 96, held_out: true}
explorer:
  reward: code
  stop: ["```"]
  truncated_reward: 0.0
operators:
  - mask_response_truncated
trainer:
  steps: 20
  groups_per_step: 4
  learning_rate: 5.0e-6
