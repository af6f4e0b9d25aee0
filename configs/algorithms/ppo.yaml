# PPO. It has no group baseline, so a truncated response is not masked. It is trained on with a reward of 0.
run_dir: runs/ppo
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256, max_response_tokens: 16}
tasks: {path: ../sums/train.jsonl, eval_path: ../sums/eval.jsonl}
explorer: {truncated_reward: 0.0}
operators: []
trainer: {algorithm: ppo, steps: 10, learning_rate: 5.0e-6}
