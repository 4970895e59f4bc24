# The one-page MLP with 128 sigmoid units, from models/textbook/mlp.py
defaults:
  - /schema/textbook_mlp@_here_

name: textbook_mlp
hidden_sizes: [128]
