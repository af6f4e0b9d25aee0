# DAPO. The last two operators implement its dynamic sampling and its soft overlong penalty.
run_dir: runs/dapo
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256, max_response_tokens: 16}
tasks: {path: ../sums/train.jsonl, eval_path: ../sums/eval.jsonl}
explorer: {truncated_reward: 0.0}
operators:
  - mask_response_truncated
  - drop_equal_rewards
  - {name: overlong_penalty, max_tokens: 16, buffer_tokens: 2, penalty: 0.25}
trainer: {algorithm: dapo, steps: 10, learning_rate: 5.0e-6}
