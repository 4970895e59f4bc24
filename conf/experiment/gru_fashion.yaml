# @package _global_
# Preset: a GRU that reads Fashion-MNIST row by row
defaults:
  - override /data: fashion_mnist
  - override /model: gru

name: gru_fashion
model:
  hidden_size: 128
optimizer:
  lr: 0.008
  warmup: 0.05
trainer:
  max_epochs: 16
  gradient_clip_val: 1
