# Convolutional network in LeNet-5's shape
defaults:
  - /schema/lenet@_here_

name: lenet
channels: [6, 16]
hidden_sizes: [120, 84]
