# Train a program that is written on the OpenAI Agents SDK, with GRPO alone. It needs: pip install openai-agents
run_dir: runs/calculator_agent
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: ../configs/tools.jinja  # The model's own chat template ignores tools.
  max_model_len: 640
  max_response_tokens: 48
tasks:
  path: {name: calculator_tasks.py:questions, count: 1000, first: 200}
  eval_path: {name: calculator_tasks.py:questions, count: 32}
explorer:
  workflow: {name: agent, command: [python, calculator_agent.py]}
  concurrency: 16  # Each episode is a process of its own.
  reward: math
  truncated_reward: 0.0
trainer:
  steps: 8
  groups_per_step: 2
  learning_rate: 1.0e-5
