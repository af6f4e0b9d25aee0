# GRPO on arithmetic of mixed difficulty, where most groups are all wrong unless a curriculum picks the tasks.
run_dir: runs/curriculum
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 256
  max_response_tokens: 8
tasks:
  path: {name: levels.py:tasks, per_level: 70, first: 20}
  eval_path: {name: levels.py:tasks, per_level: 20}
  sampler: {name: curriculum, by: level}  # Tasks of one level share what is known of their pass rate.
explorer:
  group_size: 8
  temperature: 0.5
  truncated_reward: 0.0
evaluation:
  every: 5
  temperature: 0
trainer:
  steps: 15
  groups_per_step: 8
  learning_rate: 3.0e-6
