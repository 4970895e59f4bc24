# An LSTM whose forget gates start open, for long sequences
defaults:
  - /schema/lstm@_here_

name: lstm
chrono: true
