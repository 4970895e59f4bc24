# @package _global_
# Your .npz file with x and y: data.path=FILE
defaults:
  - /schema/arrays@data

data:
  name: arrays
  batch_size: 32
trainer:
  max_epochs: auto
  patience: auto
  gradient_clip_val: 1
