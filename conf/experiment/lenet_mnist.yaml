# @package _global_
# Preset: LeNet-5's 61,706 parameters on MNIST, with distortions
defaults:
  - override /data: mnist
  - override /model: lenet

name: lenet_mnist
data:
  shift: 2
  rotate: 12
  zoom: 0.15
optimizer:
  warmup: 0.05
trainer:
  max_epochs: 60
  monitor: val/loss
