# ALFWorld, sized for one large GPU. It needs the `alfworld` extra and the games from `alfworld-download`.
run_dir: runs/alfworld
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
  max_model_len: 20480
  max_prompt_tokens: 16384
  max_response_tokens: 512
tasks:
  path: {name: alfworld, split: train}
  eval_path: {name: alfworld, split: valid_unseen}
explorer:
  workflow:
    name: environment
    env: alfworld
    max_env_steps: 30
    system_prompt: >-
      You are in a house, with a task to do. Think briefly, then give one of the listed commands as
      <action>command</action>.
trainer:
  steps: 150
  groups_per_step: 16
