# Long short-term memory with explicit gates, 64 units
defaults:
  - /schema/lstm@_here_

name: lstm
