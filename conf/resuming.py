"""A stored run's settings, and the few that may change when it goes on.

Nothing here passes through Hydra, which would resolve `${...}` in a file from someone else.
"""

from dataclasses import make_dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from handgrad.conf.messages import all_keys, explain
from handgrad.conf.overrides import PATH_KEYS
from handgrad.conf.schema import CHANGEABLE, SCHEMAS, Config
from handgrad.errors import UserError, unknown


def _applies(group: str, name: str, settings: dict[str, Any]) -> bool:
    """A run of an earlier release lacks the keys that came later."""
    schema = SCHEMAS.get(group, {}).get(settings[group].get("name"))
    return name in settings[group] or name in getattr(schema, "__dataclass_fields__", ())


def changed(settings: dict[str, Any], words: list[str]) -> Config:
    """`words` are KEY=VALUE."""
    known = all_keys()
    for word in words:
        key, equals, text = word.partition("=")
        group, _, name = key.partition(".")
        if not equals:
            raise UserError(f"cannot read {word!r}: write KEY=VALUE")
        if key not in CHANGEABLE and (key in known or key in settings):
            raise UserError(f"{key} cannot change within a run; these can: {', '.join(CHANGEABLE)}")
        if key not in CHANGEABLE or not _applies(group, name, settings):
            raise unknown("key", key, [k for k in CHANGEABLE if k != key])
        if key in PATH_KEYS:
            settings[group][name] = str(Path(text).expanduser().absolute())
            continue
        typed = OmegaConf.structured(make_dataclass("Setting", [(name, known[key])]))
        try:
            if "${" in text:
                raise UserError(f"cannot read {word!r}: write a plain value")
            typed.merge_with_dotlist([f"{name}={text}"])
            settings[group] |= OmegaConf.to_container(typed)
        except (OmegaConfBaseException, YAMLError) as error:
            raise explain(error) from error
    return Config.from_plain(settings)
