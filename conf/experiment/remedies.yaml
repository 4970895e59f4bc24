# @package _global_
# Comparison: ten sigmoid layers, against each remedy for their vanishing gradient
defaults:
  - deep_sigmoid

name: remedies
variants:
  sigmoid: {}
  relu: {model: {activation: relu, init: kaiming}}
  leaky_relu: {model: {activation: leaky_relu, init: kaiming}}
  elu: {model: {activation: elu}}
  batch_norm: {model: {batch_norm: true}}
  residual: {model: {residual: true}}
show: [test/acc, gradient/first_layer]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: sigmoid,relu,leaky_relu,elu,batch_norm,residual
      seed: 0,1,2
