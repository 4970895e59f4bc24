"""Checkpoints of earlier formats, brought into today's."""

from typing import Any


def from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew a model's code by its cells alone."""
    content["code"] = {"cells": content.pop("cells")}
    content["edited_loss"] = {}
    return content | {"format_version": 2}
