# @package _global_
# Comparison: an MLP against LeNet on the digits
name: mlp_against_cnn
optimizer:
  lr: 0.003
trainer:
  monitor: val/acc
show: [test/acc, parameters]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: mlp,lenet
      seed: 0,1,2
