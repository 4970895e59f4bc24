# Baseline: model=rnn on torch.nn.RNN, from the same starting weights
defaults:
  - rnn

name: torch_rnn
