# @package _global_
# Preset: two convolutions on Fashion-MNIST
defaults:
  - override /data: fashion_mnist
  - override /model: lenet

name: lenet_fashion
model:
  channels: [32, 64]
  kernel_size: 3
  hidden_sizes: [256]
  batch_norm: true
  dropout: 0.3
data:
  shift: 1
  flip: true
optimizer:
  warmup: 0.05
trainer:
  max_epochs: 15
