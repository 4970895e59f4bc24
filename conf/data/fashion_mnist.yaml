# @package _global_
# 70,000 pictures of clothes, 28×28; downloaded, or read from data.root
defaults:
  - /schema/idx@data

data:
  name: fashion_mnist
trainer:
  max_epochs: 12
  monitor: val/acc
