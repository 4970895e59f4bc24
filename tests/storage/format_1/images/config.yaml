name: lenet_arrays
run_dir: images
seed: 0
variant: null
variants: {}
show: []
model:
  name: lenet
  engine: auto
  dropout: 0.0
  hidden_sizes:
  - 3
  activation: relu
  init: kaiming
  batch_norm: false
  channels:
  - 1
  - 1
  kernel_size: 5
  stack: 1
  pooling: max
data:
  name: arrays
  batch_size: 32
  num_workers: 0
  val_fraction: 0.1
  split_seed: 0
  shift: 0.0
  rotate: 0.0
  zoom: 0.0
  flip: false
  path: images.npz
  test_fraction: 0.2
  task: auto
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
