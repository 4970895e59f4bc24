"""The four networks, each on one page, from its weights to its last gradient."""
