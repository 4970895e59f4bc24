# @package _global_
# Comparison: RNN, GRU and LSTM recall one marked symbol after more and more noise
defaults:
  - override /data: copy

name: distance
data:
  length: 1
  noise: true
  examples: 8000
model:
  hidden_size: 32
trainer:
  max_epochs: 5
gradients:
  enabled: false
show: [test/acc]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: rnn,gru,lstm,chrono_lstm
      data.distance: 5,10,20,40
      seed: 0,1,2
