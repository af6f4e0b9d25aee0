# Supervised fine-tuning. Each question and its answer form one conversation.
run_dir: runs/sft
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256}
tasks: {path: ../sums/train.jsonl, eval_path: ../sums/eval.jsonl, shuffle: true}
trainer: {algorithm: sft, steps: 10, groups_per_step: 16, learning_rate: 5.0e-5, schedule: cosine}
