# @package _global_
# Comparison: how an RNN's spectral radius decides its gradient's fate over 64 steps
defaults:
  - override /model: rnn

name: spectral_radius
model:
  read: pixels
optimizer:
  lr: 0.002
trainer:
  max_epochs: 20
  gradient_clip_val: 1
show: [gradient/first_step, test/acc]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.orthogonal: 0.5,0.9,1.0,1.2,1.5,2.0,3.0
      seed: 0,1,2
