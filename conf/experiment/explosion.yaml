# @package _global_
# Comparison: an RNN whose gradient explodes, against clipping and a lower learning rate
defaults:
  - override /model: rnn
  - override /optimizer: sgd

name: explosion
model:
  read: pixels
  orthogonal: 1.2
optimizer:
  lr: 0.02
variants:
  neither: {}
  clipping: {trainer: {gradient_clip_val: 1}}
  lower_rate: {optimizer: {lr: 0.002}}
show: [test/acc, gradient/peak]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: neither,clipping,lower_rate
      seed: 0,1,2
