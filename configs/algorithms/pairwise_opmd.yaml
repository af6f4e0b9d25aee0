# Online policy mirror descent over pairs of episodes.
run_dir: runs/pairwise_opmd
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256, max_response_tokens: 16}
tasks: {path: ../sums/train.jsonl, eval_path: ../sums/eval.jsonl}
explorer: {truncated_reward: 0.0}
operators: [mask_response_truncated]
trainer: {algorithm: {name: pairwise_opmd, tau: 1.0}, steps: 10, learning_rate: 5.0e-6}
