# A small model learns two-command TextWorld quests: first by SFT on a few walkthroughs, then by GRPO on wins alone.
# Each game is generated from its task's seed on first use. This config needs the `textworld` extra.
run_dir: runs/textworld
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 512
  max_response_tokens: 16
tasks:
  path: {name: seeds, count: 64}
  eval_path: {name: seeds, count: 64, first: 1000}
explorer:
  workflow:
    name: environment
    env: &env {name: textworld, rooms: 1, objects: 2, quest_length: 2, show_commands: false, processes: 1}
    max_env_steps: 2
    system_prompt: &system_prompt Reply with one command.
  stop: ["\n", ".", ","]  # A valid command contains none of these.
  truncated_reward: 0.0
evaluation:
  temperature: 0
trainer:
  expert:
    path: {name: textworld_walkthroughs, count: 32, first: 32, env: *env, system_prompt: *system_prompt}
    warmup_steps: 8
  steps: 40
  groups_per_step: 4
  learning_rate: 5.0e-5
  schedule: linear
  decay_steps: 40
