# The CPU
accelerator: cpu
