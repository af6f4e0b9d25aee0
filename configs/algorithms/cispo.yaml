# CISPO. Its cap on the ratio has no effect in a batch's first update, so this config uses two mini-batches.
run_dir: runs/cispo
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256, max_response_tokens: 16}
tasks: {path: ../sums/train.jsonl, eval_path: ../sums/eval.jsonl}
explorer: {truncated_reward: 0.0}
operators: [mask_response_truncated]
trainer: {algorithm: cispo, steps: 10, mini_batches: 2, learning_rate: 3.0e-6}
