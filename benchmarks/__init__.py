"""Timings beside the peers, for `handgrad bench`."""
