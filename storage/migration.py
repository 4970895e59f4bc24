"""Checkpoints of earlier formats, brought into today's."""

from typing import Any

from handgrad.inputs.tables.layout import Layout, Notation

# Format 1 rounded 16-bit pixels to 8 bits. Where their standard deviation was below this many
# levels, that rounding lost the picture, so it is not repeated.
FEWEST_LEVELS = 8


def from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 knew a model's code by its cells alone, and did not record a table's layout."""
    content["code"] = {"cells": content.pop("cells")}
    content["edited_loss"] = {}
    preparation = content["preparation"]
    data = content["config"]["data"]
    if preparation["kind"] in ("table", "series"):
        order = data.get("date_order")
        # A table's model learnt two-digit years as 1969 to 2068.
        notations = [Notation(name, None, order, 1969) for name in preparation.get("dates", [])]
        if preparation.get("time"):
            notations.append(Notation(preparation["time"], date_order=order))
        preparation["layout"] = Layout(decimal=data.get("decimal"), notations=notations).plain()
    if data["name"] == "image_folder":
        preparation["rounds_pixels"] = min(preparation["scaler"]["std"]) > FEWEST_LEVELS
    return content | {"format_version": 2, "first_format": 1}
