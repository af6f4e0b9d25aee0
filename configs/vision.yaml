# A small vision-language model learns to count the discs in images that the workflow draws.
run_dir: runs/vision
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  policy: {name: language, freeze_vision: true, processor: {do_image_splitting: false}}
  max_model_len: 256
  max_response_tokens: 8
tasks:
  path: {name: seeds, count: 1000}
  eval_path: {name: seeds, count: 32, first: 1000}
explorer:
  workflow: shapes.py:count_discs
  truncated_reward: 0.0
evaluation:
  samples: 4
operators:
  - mask_response_truncated
trainer:
  steps: 15
  groups_per_step: 3
  learning_rate: 5.0e-6
