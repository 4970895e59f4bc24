# @package _global_
# Comparison: dropout and an L2 penalty, for a large MLP with 144 examples to learn from
defaults:
  - override /model: mlp
  - override /optimizer: adam

name: regularisation
data:
  val_fraction: 0.9
optimizer:
  lr: 0.003
trainer:
  max_epochs: 60
variants:
  neither: {}
  dropout: {model: {dropout: 0.5, input_dropout: 0.2}}
  l2: {optimizer: {weight_decay: 0.01}}
show: [test/acc, test/loss, train/loss]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: neither,dropout,l2
      seed: 0,1,2
