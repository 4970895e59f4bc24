# @package _global_
# 1,797 handwritten digits, 8×8, bundled with scikit-learn
defaults:
  - /schema/images@data

data:
  name: digits
  batch_size: 32
optimizer:
  lr: 0.01
trainer:
  max_epochs: 30
