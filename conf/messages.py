"""Hydra's and OmegaConf's errors as one line: the cause, and the nearest thing that is valid."""

import re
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
    inner = _omegaconf_cause(error)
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


def _omegaconf_cause(error: BaseException) -> OmegaConfBaseException | None:
    """Hydra wraps OmegaConf's errors, and only the inner one knows the key at fault."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    return cause


def unknown_key(key: str, schema: type | None) -> UserError:
    """`schema` belongs to the group that lacks the key. A user's own group may have none."""
    if key == "experiment":
        # Without that line, Hydra puts the file's keys under the name of its group.
        return UserError("an experiment's YAML file must start with the line `# @package _global_`")
    group, _, leaf = key.rpartition(".")
    every_key = [*GROUPS, *all_keys()]
    group_keys = _field_names(schema)
    if group and key in every_key and not get_close_matches(leaf, group_keys, cutoff=0.9):
        return UserError(f"the chosen {group} has no {key}: choose another with {group}=NAME")
    # Keys are compared by their last word, so that `lr` finds `optimizer.lr`.
    full_keys = {}
    for other in every_key:
        if not group or not other.startswith(f"{group}."):
            full_keys[other.rpartition(".")[2]] = other
    for name in group_keys:
        full_keys[name] = f"{group}.{name}" if group else name
    if nearest := get_close_matches(leaf.lower(), full_keys, n=1):
        return UserError(f"unknown key {key!r}: did you mean {full_keys[nearest[0]]!r}?")
    return UserError(f"unknown key {key!r}: choose from {', '.join(group_keys or GROUPS)}")


def _field_names(schema: type | None) -> list[str]:
    if schema is None or not is_dataclass(schema):
        return []
    return [field.name for field in fields(schema)]


def all_keys() -> dict[str, object]:
    """The type of every key that any schema has, by its dotted name."""
    types: dict[str, object] = {}
    for top in fields(Config):
        if top.name in SCHEMAS:
            schemas = list(SCHEMAS[top.name].values())
        elif isinstance(top.type, type) and is_dataclass(top.type):
            schemas = [top.type]
        else:
            types[top.name] = top.type
            continue
        for schema in schemas:
            types |= {f"{top.name}.{field.name}": field.type for field in fields(schema)}
    return types


def refuse_added_keys(config: DictConfig, prefix: str = "") -> None:
    """Hydra lets `+key=value` past any schema, and nothing would ever read that key."""
    schema = OmegaConf.get_type(config)
    known = _field_names(schema)  # It is empty if the group has no schema.
    for key, value in config.items_ex(resolve=False):
        if known and key not in known:
            raise unknown_key(f"{prefix}{key!s}", schema)
        is_list = isinstance(value, ListConfig) and config[key] is not None
        if known and is_list and any(OmegaConf.is_config(item) for item in value):
            raise UserError(f"{prefix}{key!s} takes a flat list, got {value}")
        if isinstance(value, DictConfig):
            refuse_added_keys(value, f"{prefix}{key!s}.")
