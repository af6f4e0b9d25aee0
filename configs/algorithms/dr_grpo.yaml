# Dr. GRPO, which is GRPO without normalization by the rewards' standard deviation or by response length.
run_dir: runs/dr_grpo
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256, max_response_tokens: 16}
tasks: {path: ../sums/train.jsonl, eval_path: ../sums/eval.jsonl}
explorer: {truncated_reward: 0.0}
operators: [mask_response_truncated]
trainer: {algorithm: {name: grpo, normalize_std: false, aggregate: episode_sum}, steps: 10, learning_rate: 5.0e-6}
