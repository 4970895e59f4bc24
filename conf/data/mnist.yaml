# @package _global_
# 70,000 handwritten digits, 28×28; downloaded, or read from data.root
defaults:
  - /schema/idx@data

data:
  name: mnist
trainer:
  max_epochs: 12
  monitor: val/acc
