"""Command-line words on their way to Hydra's override grammar."""

import re
from itertools import pairwise, takewhile
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString

from handgrad.errors import UserError

PATH_KEYS = ("run_dir", "data.root", "data.path")
TEXT_KEYS = (
    *PATH_KEYS,
    "name",
    "gradients.include",
    "data.target",
    "data.text",
    "data.time",
    "data.group",
)
LIST_KEYS = ("data.ignore", "data.categories", "data.columns", "data.numbers", "data.missing")
SWEEP_FLAGS = ("-m", "--multirun")
FLAGS = (*SWEEP_FLAGS, "-h", "--help", "--hydra-help", "--resolve", "-i", "--info")
VALUE_FLAGS = ("-c", "--cfg", "-p", "--package", "-cd", "--config-dir", "-cn", "--config-name")


def for_hydra(words: list[str]) -> list[str]:
    """The overrides first and the flags after them: Hydra cannot read the two mixed."""
    sweep = any(word in SWEEP_FLAGS for word in words)
    overrides, flags = [], []
    for before, word in pairwise(["", *words]):
        if before in VALUE_FLAGS or word.partition("=")[0] in FLAGS + VALUE_FLAGS:
            flags.append(word)
        elif word.startswith("-"):
            raise UserError(f"unknown flag {word}: write KEY=VALUE, with a key from --help")
        else:
            overrides.append(_protect(word, sweep))
    return [*overrides, *flags]


def _protect(word: str, sweep: bool) -> str:
    """Quote a path or name, so that Hydra takes it as the shell handed it over.

    Unquoted, `café`, `~/x` and `a(1)` are syntax errors, `a,b` is a sweep and `2024.10` a number.
    """
    prefixed_key, _, value = word.partition("=")
    key = prefixed_key.lstrip("+")
    already_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if key in LIST_KEYS and value != "null" and not re.search("['\"]|\\],\\[", value):
        names = value[1:-1] if value.startswith("[") and value.endswith("]") else value
        quoted = (_quoted(name.strip()) for name in names.split(",") if name.strip())
        return f"{prefixed_key}=[{','.join(quoted)}]"
    if key not in TEXT_KEYS or "=" not in word or value == "null" or already_quoted:
        return word
    several = sweep and key != "run_dir" and not Path(value).expanduser().exists()
    return f"{prefixed_key}={','.join(map(_quoted, value.split(',') if several else [value]))}"


def _quoted(text: str) -> str:
    no_interpolation = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(no_interpolation, Quote.single).with_quotes()


def swept_values(words: list[str]) -> dict[str, str]:
    """Inside a sweep that `words` started: this job's values of the keys that vary."""
    hydra, parser = HydraConfig.get(), OverridesParser.create()
    listed = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    typed = takewhile(lambda word: not word.startswith("-"), for_hydra(words))
    asked = parser.parse_overrides([*listed, *typed])
    is_swept = {override.key_or_group: override.is_sweep_override() for override in asked}
    own = parser.parse_overrides(list(hydra.overrides.task))
    return {o.key_or_group: _shown(o) for o in own if is_swept.get(o.key_or_group, True)}


def _shown(override: Override) -> str:
    value = override.value()
    if isinstance(value, float) and len(repr(value)) > 12:  # drawn by a search
        return f"{value:.4g}"
    return value if isinstance(value, str) else override.get_value_element_as_str()
