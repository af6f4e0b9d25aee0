# GRPO against a Hugging Face reward model. This one is a small stand-in that rates only a response's relevance to the
# question, so it pays for repeating the question too. For real training, name a model that was trained on preferences.
run_dir: runs/reward_model
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_model_len: 256
  max_response_tokens: 48
tasks:
  path: {name: calculator.py:products, count: 1000, first: 200}
  eval_path: {name: calculator.py:products, count: 32}
explorer:
  reward: {name: reward_model, path: cross-encoder/ms-marco-MiniLM-L6-v2}
  truncated_reward: -12.0  # This is below the usual scores. Without it, nothing teaches the model to finish.
trainer:
  steps: 10
  learning_rate: 3.0e-6
