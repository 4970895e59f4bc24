# @package _global_
# Preset: the 784-800-10 MLP on MNIST
defaults:
  - override /data: mnist
  - override /model: mlp

name: mlp_mnist
model:
  hidden_sizes: [800]
  dropout: 0.3
  input_dropout: 0.3
optimizer:
  lr: 0.0015
  warmup: 0.05
trainer:
  max_epochs: 40
