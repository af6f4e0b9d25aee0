# Two Reasoning Gym datasets, from whose levels the curriculum chooses. This config needs the `reasoning-gym` extra.
# It shows the settings. This model hardly ever solves these tasks, so name a larger one to see it learn.
run_dir: runs/reasoning_gym
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 256
  max_response_tokens: 48
tasks:
  sources:
    - {name: sums, path: {name: reasoning_gym, dataset: chain_sum, levels: [0, 1, 2], count: 300}}
    - {name: legs, path: {name: reasoning_gym, dataset: leg_counting, levels: [0, 1], count: 200}}
  eval_path: {name: reasoning_gym, dataset: chain_sum, levels: [0, 1, 2], count: 30, first: 1000}
  sampler: {name: curriculum, by: level}
explorer:
  reward: reasoning_gym
  truncated_reward: 0.0
trainer:
  steps: 20
  learning_rate: 3.0e-6
