# @package _global_
# Generated: repeat a few symbols after a long gap
defaults:
  - /schema/copy@data

data:
  name: copy
  batch_size: 32
optimizer:
  lr: 0.01
trainer:
  max_epochs: 5
  gradient_clip_val: 1
