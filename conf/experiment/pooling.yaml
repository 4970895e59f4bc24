# @package _global_
# Comparison: max against average pooling
defaults:
  - override /model: lenet

name: pooling
optimizer:
  lr: 0.003
trainer:
  max_epochs: 20
show: [test/acc, test/loss]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.pooling: max,average
      seed: 0,1,2
