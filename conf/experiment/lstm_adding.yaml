# @package _global_
# Preset: the adding problem over 600 steps
defaults:
  - override /data: adding
  - override /model: chrono_lstm
  - override /optimizer: adam

name: lstm_adding
data:
  steps: 600
