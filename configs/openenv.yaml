# A guessing game on an OpenEnv server. Start `python configs/guess_server.py` first. This needs the `openenv` extra.
run_dir: runs/openenv
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 256
  max_response_tokens: 16
tasks:
  path: {name: seeds, count: 1000}
  eval_path: {name: seeds, count: 32, first: 1000}
explorer:
  workflow:
    name: environment
    env: {name: openenv, url: "http://127.0.0.1:8001"}
    max_env_steps: 3
  stop: ["\n", "."]
  truncated_reward: 0.0
trainer:
  steps: 20
  learning_rate: 3.0e-6
