# An MLP that sees only a sequence's last 8 steps
defaults:
  - /schema/mlp@_here_

name: mlp
hidden_sizes: [128]
window: 8
