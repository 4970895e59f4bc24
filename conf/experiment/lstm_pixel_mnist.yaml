# @package _global_
# Preset: an LSTM that reads MNIST pixel by pixel, 784 steps
defaults:
  - override /data: mnist
  - override /model: chrono_lstm

name: lstm_pixel_mnist
model:
  read: pixels
  hidden_size: 128
data:
  batch_size: 64
optimizer:
  lr: 0.005
  warmup: 0.03
  weight_decay: 0.02
trainer:
  max_epochs: 12
  gradient_clip_val: 1
