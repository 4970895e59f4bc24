"""Arrays and images."""
