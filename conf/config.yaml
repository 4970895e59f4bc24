# Later entries override earlier ones. The three schema files list every key.
defaults:
  - /schema/config@_here_
  - _self_
  - trainer: auto
  - gradients: default
  - data: digits
  - model: lstm
  - optimizer: adamw
  - experiment: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

# handgrad claims its own folders, so that no two runs share one.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_folder:${hydra.runtime.choices.experiment},${run_dir}}
    subdir: .
  help:
    template: |
      usage: handgrad train|describe [GROUP=CHOICE ...] [KEY=VALUE ...] [-m]

      `handgrad list` shows the choices. With -m, a list of values (seed=0,1,2) makes a sweep.
      With the choices given, these are the keys:

      $CONFIG
