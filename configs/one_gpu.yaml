# The same run as gsm8k.yaml, with vLLM and the trainer colocated on one 80 GB GPU.
# It needs the `vllm` and `datasets` extras.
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
  engine: {name: vllm, gpu_memory_utilization: 0.5}  # The trainer holds 22 GB between steps.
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
  method: nccl  # Here the weights go through host memory, because NCCL only connects different GPUs.
