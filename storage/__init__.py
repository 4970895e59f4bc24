"""What a run stores on disk. Nothing here imports Lightning."""
