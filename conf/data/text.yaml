# @package _global_
# Your text, for a language model: data.path=FILE
defaults:
  - /schema/text@data

data:
  name: text
  batch_size: 32
optimizer:
  lr: 0.01
trainer:
  max_epochs: auto
  gradient_clip_val: 1
