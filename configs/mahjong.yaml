# A small network learns Mahjong by self-play. This config needs the `mahjong` extra.
run_dir: runs/mahjong
model:
  policy: {name: game, network: mahjong}
tasks:
  path: {name: seeds, count: 100000}
  eval_path: {name: seeds, count: 1000, first: 2000000}
explorer:
  workflow: {name: mahjong, eval_opponents: [random, greedy]}
  group_size: 16  # A group has 16 games with four seats each, so 64 episodes share a baseline.
  concurrency: 512
evaluation:
  temperature: 0
trainer:
  algorithm: {name: grpo, step_weight: 2.0, step_discount: 0.7, kl_coef: 0.002, aggregate: token_mean}
  steps: 100
  groups_per_step: 8
  mini_batches: 8
  learning_rate: 2.0e-3
sync:
  max_staleness: 3  # The explorer keeps playing while the trainer updates the weights.
