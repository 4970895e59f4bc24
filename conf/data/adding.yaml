# @package _global_
# Generated: add the two marked numbers in a long sequence
defaults:
  - /schema/adding@data

data:
  name: adding
  batch_size: 32
optimizer:
  lr: 0.01
trainer:
  max_epochs: 5
  gradient_clip_val: 1
