# @package _global_
# Preset: a character LSTM for Tiny Shakespeare; add data.path=FILE
defaults:
  - override /data: text
  - override /model: lstm

name: lstm_shakespeare
model:
  hidden_size: 384
  embedding_size: 48
  dropout: 0.1
data:
  val_fraction: 0.02
optimizer:
  lr: 0.006
  weight_decay: 0.2
  schedule: linear
  warmup: 0.02
trainer:
  max_epochs: 11
