# @package _global_
# Your .npz file with x and y: data.path=FILE
defaults:
  - /schema/arrays@data

data:
  name: arrays
  batch_size: 32
trainer:
  max_epochs: 30
  patience: 10
  gradient_clip_val: 1
