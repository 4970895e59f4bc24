# Gated recurrent unit, 64 units
defaults:
  - /schema/gru@_here_

name: gru
