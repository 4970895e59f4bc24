name: mlp_table
run_dir: table
seed: 0
variant: null
variants: {}
show: []
model:
  name: mlp
  engine: auto
  dropout: 0.0
  hidden_sizes:
  - 4
  activation: relu
  init: kaiming
  batch_norm: true
  residual: false
  input_dropout: 0.0
  window: null
  embedding_size: 32
data:
  name: table
  batch_size: 32
  num_workers: 0
  val_fraction: 0.1
  split_seed: 0
  path: plants.csv
  test_fraction: 0.2
  target: mass
  ignore: []
  encoding: utf-8
  decimal: null
  date_order: null
  task: auto
  categories: []
  text: null
  level: words
  vocabulary: 10000
  max_length: 512
optimizer:
  name: adamw
  lr: 0.004
  momentum: 0.9
  weight_decay: 0.1
  schedule: cosine
  warmup: 0.0
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 32-true
  max_epochs: 1
  gradient_clip_val: 1.0
  gradient_clip_algorithm: norm
  accumulate_grad_batches: 1
  monitor: val/loss
  patience: 10
  checkpoint_minutes: 2.0
gradients:
  enabled: true
  points: 250
  probes: 20
  include: null
