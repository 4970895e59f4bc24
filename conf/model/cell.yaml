# Any plain cell: model.cell=FILE.py:CLASS, or a published one (LEM by default)
defaults:
  - /schema/cell@_here_

name: cell
