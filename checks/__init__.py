"""Comparison with torch.nn and with finite differences."""
