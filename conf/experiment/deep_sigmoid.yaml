# @package _global_
# Ten sigmoid layers that fail to learn: watch grad_norm shrink towards the input
defaults:
  - override /model: mlp
  - override /optimizer: sgd

name: deep_sigmoid
model:
  hidden_sizes: [32, 32, 32, 32, 32, 32, 32, 32, 32, 32]
  activation: sigmoid
  init: xavier
optimizer:
  lr: 0.01
