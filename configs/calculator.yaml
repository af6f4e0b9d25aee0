# A small model learns to ask a calculator.
run_dir: runs/calculator
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: tools.jinja  # the model's own ignores tools
  max_model_len: 512
  max_response_tokens: 48
tasks:
  path: {name: calculator.py:products, count: 1000, first: 48}
  eval_path: {name: calculator.py:products, count: 48}
explorer:
  workflow: {name: tool_agent, tools: [calculator.py:calculator], max_turns: 2}
  reward: math
  temperature: 0.7
  truncated_reward: 0.0
operators:
  - mask_response_truncated
trainer:
  steps: 10
  groups_per_step: 4
  learning_rate: 3.0e-6
