# The task of calculator.yaml, with the tool behind an MCP server. This config needs the `mcp` extra.
run_dir: runs/mcp
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: tools.jinja  # The model's own chat template ignores tools.
  max_model_len: 512
  max_response_tokens: 48
tasks:
  path: {name: calculator.py:products, count: 1000, first: 200}
  eval_path: {name: calculator.py:products, count: 32}
explorer:
  workflow:
    name: tool_agent
    tools:
      - {name: mcp, command: [calculator_server.py], shared: true}  # It keeps no state, so episodes can share it.
    max_turns: 2
  truncated_reward: 0.0
operators:
  - mask_response_truncated
trainer:
  expert: {path: {name: calculator.py:worked_examples, count: 100, first: 100}, warmup_steps: 4}
  steps: 8
  groups_per_step: 2
  learning_rate: 5.0e-5
