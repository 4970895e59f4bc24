"""Text, as tokens."""
