"""Hydra's and OmegaConf's errors as one line: the cause, and the nearest thing that is valid."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from difflib import get_close_matches

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from handgrad.conf.choices import GROUPS
from handgrad.conf.schema import SCHEMAS, Config
from handgrad.errors import UserError, unknown


def explain(error: BaseException) -> UserError:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        return unknown(group, name, error.options)
    if isinstance(error, OverrideParseException):
        return UserError(
            f"cannot read {error.override!r}: write KEY=VALUE, and a list as KEY=[1,2]"
        )
    inner: BaseException | None = error
    while inner is not None and not isinstance(inner, OmegaConfBaseException):
        inner = inner.__cause__ or inner.__context__
    first_line = str(inner or error).strip().splitlines()[0]
    if isinstance(inner, ConfigKeyError | ConfigAttributeError):
        return unknown_key(str(inner.full_key), inner.object_type)
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", first_line):
        return UserError(
            f"{ambiguous[1]} has several values: add -m for a sweep, or [ ] for a list"
        )
    if inner is not None:
        if "ListConfig" in first_line:
            first_line = "this key takes a list, such as [64] or [64,32]"
        where = re.match(r"Error merging override (.*)", str(error))
        return UserError(f"{where[1] if where else inner.full_key}: {first_line}")
    return UserError(first_line)


def unknown_key(key: str, owner: type | None) -> UserError:
    """`owner` is the schema of the group that lacks the key, if it has one."""
    group, _, leaf = key.rpartition(".")
    anywhere = [*GROUPS, *all_keys()]
    here = [field.name for field in fields(owner)] if owner and is_dataclass(owner) else []
    if key == "experiment":  # its keys landed under that name
        return UserError("an experiment's YAML file must start with the line `# @package _global_`")
    if group and key in anywhere and not get_close_matches(leaf, here, cutoff=0.9):
        return UserError(f"the chosen {group} has no {key}: choose another with {group}=NAME")
    candidates = {
        name.rpartition(".")[2]: name
        for name in anywhere
        if not group or not name.startswith(f"{group}.")
    }
    candidates |= {name: f"{group}.{name}".lstrip(".") for name in here}
    if nearest := get_close_matches(leaf.lower(), candidates, n=1):
        return UserError(f"unknown key {key!r}: did you mean {candidates[nearest[0]]!r}?")
    return UserError(f"unknown key {key!r}: choose from {', '.join(here or GROUPS)}")


def all_keys() -> dict[str, object]:
    """The type of every key that any schema has, by its dotted name."""

    def walk(schema: type, prefix: str) -> Iterator[tuple[str, object]]:
        for field in fields(schema):
            nested = [field.type] if is_dataclass(field.type) else []
            if not prefix:
                nested += SCHEMAS.get(field.name, {}).values()
            for inner in nested:
                yield from walk(inner, f"{field.name}.")  # type: ignore[arg-type]
            if not nested:
                yield prefix + field.name, field.type

    return dict(walk(Config, ""))


def refuse_added_keys(config: DictConfig, prefix: str = "") -> None:
    """Hydra lets `+key=value` past any schema, and nothing would ever read that key."""
    schema = OmegaConf.get_type(config)
    known = {field.name for field in fields(schema)} if schema and is_dataclass(schema) else None
    for key, value in config.items_ex(resolve=False):
        if known is not None and key not in known:
            raise unknown_key(f"{prefix}{key!s}", schema)
        is_list = isinstance(value, ListConfig) and config[key] is not None
        if known and is_list and any(map(OmegaConf.is_config, value)):
            raise UserError(f"{prefix}{key!s} takes a flat list, got {value}")
        if isinstance(value, DictConfig):
            refuse_added_keys(value, f"{prefix}{key!s}.")
