# @package _global_
# Generated English: "is" or "are", with 0 to 4 nouns after the subject
defaults:
  - /schema/agreement@data

data:
  name: agreement
  batch_size: 32
optimizer:
  lr: 0.01
trainer:
  max_epochs: 5
  gradient_clip_val: 1
