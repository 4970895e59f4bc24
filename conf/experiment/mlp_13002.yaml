# @package _global_
# Preset: the 784-16-16-10 MLP on MNIST, with 13,002 parameters
defaults:
  - override /data: mnist
  - override /model: mlp

name: mlp_13002
model:
  hidden_sizes: [16, 16]
  activation: elu
  input_dropout: 0.1
optimizer:
  lr: 0.005
trainer:
  max_epochs: 50
