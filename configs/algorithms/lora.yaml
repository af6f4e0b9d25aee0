# GRPO with LoRA adapters. It needs the `lora` extra.
run_dir: runs/lora
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256, max_response_tokens: 16, lora: {rank: 8}}
tasks: {path: ../sums/train.jsonl, eval_path: ../sums/eval.jsonl}
explorer: {truncated_reward: 0.0}
operators: [mask_response_truncated]
trainer: {algorithm: grpo, steps: 10, learning_rate: 1.0e-4}
