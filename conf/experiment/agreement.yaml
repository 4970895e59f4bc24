# @package _global_
# Comparison: subject and verb with more and more nouns between, against a fixed-window MLP
defaults:
  - override /data: agreement

name: agreement
data:
  examples: 6000
trainer:
  max_epochs: 4
gradients:
  enabled: false
show: [test/acc]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: window_mlp,rnn,lstm
      data.distractors: 0,1,2,3,4
      seed: 0,1,2
