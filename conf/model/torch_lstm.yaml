# Baseline: model=lstm on torch.nn.LSTM, from the same starting weights
defaults:
  - lstm

name: torch_lstm
