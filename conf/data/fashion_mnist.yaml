# 70,000 pictures of clothes, 28×28; downloaded, or read from data.root
defaults:
  - /schema/idx@_here_

name: fashion_mnist
