"""Worked examples that compute their numbers. The command, notebooks and tests share them."""

from handgrad.lessons.catalogue import explain, lessons

__all__ = ["explain", "lessons"]
