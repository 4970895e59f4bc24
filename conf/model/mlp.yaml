# Multilayer perceptron, 256 and 128 ReLU units
defaults:
  - /schema/mlp@_here_

name: mlp
hidden_sizes: [256, 128]
