# The one-page RNN, 64 units, from models/textbook/rnn.py
defaults:
  - /schema/textbook_recurrent@_here_

name: textbook_rnn
