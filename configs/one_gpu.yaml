# gsm8k.yaml on vLLM, for one 80 GB GPU at which the two sides take turns. Needs the `vllm` and `datasets` extras.
run_dir: runs/one_gpu
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
  max_model_len: 1024
  max_response_tokens: 512
tasks:
  path: {name: huggingface, path: openai/gsm8k, subset: main, split: train}
  eval_path: {name: huggingface, path: openai/gsm8k, subset: main, split: test}
  shuffle: true
explorer:
  engine: {name: vllm, gpu_memory_utilization: 0.5}  # the trainer keeps 22 GB between its steps
  workflow:
    name: single_turn
    system_prompt: Work the problem out step by step, and put the final number in \boxed{}.
  truncated_reward: 0.0
operators:
  - mask_response_truncated
evaluation: {every: 50, temperature: 0}
trainer:
  steps: 200
  groups_per_step: 32
sync:
  method: nccl  # through host memory here, since NCCL joins only different GPUs
