# On-policy distillation from a larger model. The reward is logged, but does not affect training.
run_dir: runs/opd
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256, max_response_tokens: 16}
tasks: {path: ../sums/train.jsonl, eval_path: ../sums/eval.jsonl}
explorer: {reward: math, truncated_reward: 0.0}
trainer:
  # Four in five responses are truncated at this short limit. They are still useful, because the teacher scores
  # each token separately.
  algorithm: {name: opd, teacher: HuggingFaceTB/SmolLM2-360M-Instruct, train_truncated: true}
  steps: 10
  learning_rate: 5.0e-6
