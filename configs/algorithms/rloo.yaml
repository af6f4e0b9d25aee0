# REINFORCE with a leave-one-out baseline.
run_dir: runs/rloo
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256, max_response_tokens: 16}
tasks: {path: ../sums/train.jsonl, eval_path: ../sums/eval.jsonl}
explorer: {truncated_reward: 0.0}
operators: [mask_response_truncated]
trainer: {algorithm: rloo, steps: 10, learning_rate: 5.0e-6}
