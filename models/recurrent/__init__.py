"""Recurrent cells: their equations, and the driver that makes layers of them."""
