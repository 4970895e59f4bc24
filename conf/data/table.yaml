# @package _global_
# Your CSV or TSV table: data.path=FILE data.target=COLUMN
defaults:
  - /schema/table@data

data:
  name: table
  batch_size: 32
trainer:
  max_epochs: 30
  patience: 10
  gradient_clip_val: 1
