"""A stored run's settings, and the few that may change when it goes on.

Nothing here passes through Hydra, which would resolve `${...}` in a file from someone else.
"""

from dataclasses import fields, make_dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from handgrad.conf.messages import all_keys, explain
from handgrad.conf.overrides import PATH_KEYS
from handgrad.conf.schema import CHANGEABLE, SCHEMAS, Config
from handgrad.errors import UserError, unknown


def changed(settings: dict[str, Any], words: list[str]) -> Config:
    """The stored `settings`, with the changes that `words` ask for as KEY=VALUE."""
    types = all_keys()
    for word in words:
        key, equals, text = word.partition("=")
        group, _, name = key.partition(".")
        if not equals:
            raise UserError(f"cannot read {word!r}: write KEY=VALUE")
        if key not in CHANGEABLE and (key in types or key in settings):
            raise UserError(f"{key} cannot change within a run; these can: {', '.join(CHANGEABLE)}")
        if key not in CHANGEABLE or not _group_has_key(settings, group, name):
            raise unknown("key", key, [other for other in CHANGEABLE if other != key])
        if key in PATH_KEYS:
            settings[group][name] = str(Path(text).expanduser().absolute())
        elif "${" in text:
            raise UserError(f"cannot read {word!r}: write a plain value")
        else:
            settings[group][name] = _parse(name, text, types[key])
    return Config.from_plain(settings)


def _group_has_key(settings: dict[str, Any], group: str, name: str) -> bool:
    if name in settings[group]:
        return True
    # A run of an earlier release lacks the keys that came later, but its schema has them now.
    schema = SCHEMAS.get(group, {}).get(settings[group].get("name"))
    return schema is not None and any(field.name == name for field in fields(schema))


def _parse(name: str, text: str, kind: object) -> Any:
    """Read `text` as a value of the type `kind`, by the same rules as `handgrad train`."""
    setting = OmegaConf.structured(make_dataclass("Setting", [(name, kind)]))
    try:
        setting.merge_with_dotlist([f"{name}={text}"])
        values: Any = OmegaConf.to_container(setting)
    except (OmegaConfBaseException, YAMLError) as error:
        raise explain(error) from error
    return values[name]


def stored_config(settings: dict[str, Any], words: list[str], file: Path) -> Config:
    """Like `changed`, for settings that were read from `file` and may have been damaged there."""
    try:
        config = changed(settings, words)
        if not isinstance(config.model["name"], str):
            raise TypeError("model.name is not text")
    except (KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error!r}") from error
    return config
