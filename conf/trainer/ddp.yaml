# Data parallel: a process for each GPU, or two on the CPU; trainer.devices= sets their number
accelerator: auto
devices: -1
