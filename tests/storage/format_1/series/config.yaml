name: rnn_series
run_dir: series
seed: 0
variant: null
variants: {}
show: []
model:
  name: rnn
  engine: auto
  dropout: 0.0
  hidden_size: 3
  num_layers: 1
  bidirectional: false
  read: rows
  embedding_size: 32
  initial_state: zero
  orthogonal: null
  nonlinearity: tanh
data:
  name: series
  batch_size: 32
  num_workers: 0
  val_fraction: 0.1
  path: tides.csv
  test_fraction: 0.2
  target: level
  ignore: []
  encoding: utf-8
  decimal: null
  date_order: null
  horizon: 2
  window: null
  time: null
  columns: []
optimizer:
  name: adamw
  lr: 0.001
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
  patience: 5
  checkpoint_minutes: 2.0
gradients:
  enabled: true
  points: 250
  probes: 20
  include: null
