# @package _global_
# Comparison: six published cells and the LSTM recall one marked symbol after noise
defaults:
  - override /data: copy
  - override /model: cell

name: cells
data:
  length: 1
  noise: true
  examples: 8000
model:
  cell: lstm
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
      model.cell: lstm,layer_norm_lstm,textbook_gru,indrnn,min_gru,slstm,lem
      data.distance: 10,20,40
      seed: 0,1,2
