"""Hydra's configuration: one YAML file for each choice, and their schema. No torch here."""
