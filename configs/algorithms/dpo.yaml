# Direct preference optimization (DPO).
run_dir: runs/dpo
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, max_model_len: 256}
tasks:
  path: {name: pairs.py:pairs, split: train}
  eval_path: {name: pairs.py:pairs, split: eval}
trainer: {algorithm: dpo, steps: 10, groups_per_step: 8, learning_rate: 1.0e-5}
