# Any plain cell: add model.cell=FILE.py:CLASS, or a published one such as model.cell=lem
defaults:
  - /schema/cell@_here_

name: cell
