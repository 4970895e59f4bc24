# @package _global_
# Preset: an MLP on Fashion-MNIST
defaults:
  - override /data: fashion_mnist
  - override /model: mlp

name: mlp_fashion
model:
  hidden_sizes: [512, 256]
  batch_norm: true
  dropout: 0.2
  input_dropout: 0.1
optimizer:
  lr: 0.003
  warmup: 0.05
trainer:
  max_epochs: 50
