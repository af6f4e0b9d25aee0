run_dir: runs/nim
model:
  policy: {name: game, network: {name: mlp, observations: 16, actions: 3}}
tasks:
  path: {name: seeds, count: 1000}
  eval_path: {name: seeds, count: 200, first: 1000}
explorer:
  workflow: {name: pettingzoo, env: nim.py:Nim}
  group_size: 32
evaluation: {temperature: 0}
trainer: {steps: 40, learning_rate: 3.0e-3}
