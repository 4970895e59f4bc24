"""What each configuration group offers."""

from importlib.resources import files

GROUPS = ("experiment", "model", "data", "optimizer", "trainer", "gradients")


def choices(group: str) -> dict[str, str]:
    """Each YAML file's name, and its description: its first comment."""
    found = {}
    for file in sorted((files("handgrad.conf") / group).iterdir(), key=lambda file: file.name):
        if file.name.endswith(".yaml"):
            lines = file.read_text(encoding="utf-8").splitlines()
            comments = (
                line[2:] for line in lines if line.startswith("# ") and "@package" not in line
            )
            found[file.name.removesuffix(".yaml")] = next(comments, "")
    return found
