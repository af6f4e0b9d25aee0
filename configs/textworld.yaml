# Small TextWorld games, generated from each task's seed on first use. This config needs the `textworld` extra.
# The model fits on a laptop, but rarely writes a valid command. To see it learn, use a larger model.
run_dir: runs/textworld
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 1536
  max_response_tokens: 16
tasks:
  path: {name: seeds, count: 16}
  eval_path: {name: seeds, count: 8, first: 1000}
explorer:
  workflow:
    name: environment
    env: {name: textworld, rooms: 1, objects: 2, quest_length: 1}
    max_env_steps: 3
    system_prompt: You are playing a text game. Reply with one of the listed commands, and nothing else.
  stop: ["\n", ".", ","]  # A valid command contains none of these.
  truncated_reward: 0.0
evaluation:
  samples: 4
operators:
  - mask_response_truncated
trainer:
  steps: 2
  groups_per_step: 2
  learning_rate: 3.0e-6
