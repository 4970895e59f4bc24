# A CUDA GPU, or an error if there is none
accelerator: gpu
