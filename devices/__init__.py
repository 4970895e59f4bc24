"""GPUs, as the host sees them: choosing one, sending it tensors, and what it can compute."""
