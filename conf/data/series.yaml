# @package _global_
# Your time series, to forecast: data.path=FILE data.target=COLUMN data.horizon=STEPS
defaults:
  - /schema/series@data

data:
  name: series
  batch_size: 32
optimizer:
  lr: 0.001
trainer:
  max_epochs: auto
  patience: auto
  gradient_clip_val: 1
