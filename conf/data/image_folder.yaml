# @package _global_
# Your images, in a folder for each class: data.path=FOLDER
defaults:
  - /schema/image_folder@data

data:
  name: image_folder
  batch_size: 32
optimizer:
  lr: 0.002
trainer:
  max_epochs: auto
  patience: auto
  gradient_clip_val: 1
