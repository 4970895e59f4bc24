"""Readers of users' files. Each gives what the file says, or names the place that is unclear."""
