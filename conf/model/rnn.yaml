# Plain recurrent network, 64 tanh units
defaults:
  - /schema/rnn@_here_

name: rnn
