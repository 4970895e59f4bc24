name: mlp_text
run_dir: text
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
  batch_norm: false
  residual: false
  input_dropout: 0.0
  window: null
  embedding_size: 2
data:
  name: text
  batch_size: 32
  num_workers: 0
  val_fraction: 0.05
  path: verse.txt
  test_fraction: 0.1
  encoding: utf-8
  level: characters
  vocabulary: 10000
  steps: 8
optimizer:
  name: adamw
  lr: 0.01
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
  patience: null
  checkpoint_minutes: 2.0
gradients:
  enabled: true
  points: 250
  probes: 20
  include: null
