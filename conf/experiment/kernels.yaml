# @package _global_
# Comparison: large kernels against stacks of 3×3 that see as far
defaults:
  - override /model: lenet

name: kernels
model:
  channels: [16, 16]
optimizer:
  lr: 0.003
trainer:
  max_epochs: 12
variants:
  one_5x5: {}
  two_3x3: {model: {kernel_size: 3, stack: 2}}
  one_7x7: {model: {kernel_size: 7}}
  three_3x3: {model: {kernel_size: 3, stack: 3}}
show: [test/acc, parameters]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      variant: one_5x5,two_3x3,one_7x7,three_3x3
      seed: 0,1,2
