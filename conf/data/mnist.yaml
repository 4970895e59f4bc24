# 70,000 handwritten digits, 28×28; downloaded, or read from data.root
defaults:
  - /schema/idx@_here_

name: mnist
