# This config is for a Ray cluster of two nodes with eight 80 GB GPUs each. One node trains while the other generates.
# Both nodes need the `ray`, `vllm`, `postgres` and `datasets` extras.
run_dir: /shared/runs/two_nodes
model:
  path: Qwen/Qwen2.5-7B-Instruct
  max_model_len: 4096
  max_response_tokens: 3072
tasks:
  path: {name: huggingface, path: openai/gsm8k, subset: main, split: train}
  eval_path: {name: huggingface, path: openai/gsm8k, subset: main, split: test}
  shuffle: true
explorer:
  engine: {name: vllm, tensor_parallel_size: 2}
  workflow:
    name: single_turn
    system_prompt: Work the problem out step by step, and put the final number in \boxed{}.
  truncated_reward: 0.0
buffer:
  url: postgresql://rollbook@head/two_nodes
operators:
  - mask_response_truncated
evaluation: {every: 50, temperature: 0}
trainer:
  steps: 200
  groups_per_step: 128
  micro_batch_tokens: 16384
  gradient_checkpointing: true
sync:
  method: nccl
  max_staleness: 1
launcher:
  name: ray
  address: auto
  ranks: 8
  trainer: {cpus: 4, gpus: 1}
  explorers: 4
  explorer: {cpus: 8, gpus: 2}
