"""From the programs of one time step to kernels that run all steps. It names no cell."""
