# @package _global_
# Comparison: zero against random starting weights
defaults:
  - override /model: mlp
  - override /optimizer: sgd

name: initialisation
model:
  hidden_sizes: [32]
  activation: sigmoid
show: [test/acc, test/loss]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.init: zeros,xavier
      seed: 0,1,2
