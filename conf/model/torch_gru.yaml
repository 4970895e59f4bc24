# Baseline: model=gru on torch.nn.GRU, from the same starting weights
defaults:
  - gru

name: torch_gru
