# The one-page LSTM, 64 units, from models/textbook/lstm.py
defaults:
  - /schema/textbook_recurrent@_here_

name: textbook_lstm
