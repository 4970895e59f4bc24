# LSTM whose gates also see the cell state
defaults:
  - lstm

name: peephole_lstm
