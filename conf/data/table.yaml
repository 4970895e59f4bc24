# @package _global_
# Your CSV or TSV table: data.path=FILE data.target=COLUMN
defaults:
  - /schema/table@data

data:
  name: table
  batch_size: 32
trainer:
  max_epochs: auto
  patience: auto
  gradient_clip_val: 1
