# The one-page LeNet-5, from models/textbook/lenet.py
defaults:
  - /schema/textbook@_here_

name: textbook_lenet
