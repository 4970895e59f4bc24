"""Runs a function under Hydra, once or for each job of a sweep, with checked settings."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from handgrad.conf.messages import explain, refuse_added_keys
from handgrad.conf.overrides import for_hydra
from handgrad.conf.schema import SCHEMAS, Config
from handgrad.errors import UserError, choose


def launch(
    task: Callable[[DictConfig], Any],
    words: list[str],
    sweep_folder: Callable[[str, str | None], Path] | None = None,
) -> None:
    """`words` are Hydra's command line. `sweep_folder(name, run_dir)` makes a sweep's folder."""
    store = ConfigStore.instance()
    for name, schema in {"config": Config, **SCHEMAS["model"], **SCHEMAS["data"]}.items():
        store.store(group="schema", name=name, node=schema)

    def claim(experiment: str | None, run_dir: str | None) -> str:
        if sweep_folder is None:
            raise UserError("only `handgrad train` runs sweeps: leave out -m")
        return str(sweep_folder(experiment or "sweep", run_dir))

    OmegaConf.register_new_resolver("sweep_folder", claim, use_cache=True, replace=True)
    mistakes: list[UserError] = []

    def job(config: DictConfig) -> Any:
        try:
            return task(config)
        except UserError as error:  # raised through Hydra, it would gain a second line
            mistakes.append(error)
        except OmegaConfBaseException as error:
            mistakes.append(explain(error))

    main = hydra.main("pkg://handgrad.conf", "config", version_base="1.3")(job)
    argv = ["handgrad", *for_hydra(words)]
    try:
        # Without HYDRA_FULL_ERROR, Hydra prints errors its own way and exits.
        with patch.object(sys, "argv", argv), patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
            main()
    except (HydraException, OmegaConfBaseException, MissingConfigException) as error:
        raise explain(error) from error
    except YAMLError as error:
        raise UserError(f"not valid YAML: {' '.join(str(error).split())}") from error
    if mistakes:
        raise mistakes[0]


def checked(config: DictConfig) -> Config:
    """The settings as plain objects, with `model` and `data` as dictionaries."""
    if config.variant is not None:
        changes = choose("variant", config.variant, {str(k): v for k, v in config.variants.items()})
        config = cast(DictConfig, OmegaConf.merge(config, changes))
    refuse_added_keys(config)
    for group in ("model", "data"):
        if not isinstance(config.get(group), DictConfig) or "name" not in config[group]:
            if isinstance(config.get(group), DictConfig):
                raise UserError(
                    f"the {group}'s YAML file has no `name:`, such as `name: my_file:MyNet`"
                )
            raise UserError(f"no {group} is chosen: add {group}=NAME, from `handgrad list`")
    if OmegaConf.is_missing(config.data, "path"):
        raise UserError(f"data={config.data.name} reads your own data: add data.path=...")
    values = cast(
        dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    )
    for key in ("path", "root"):  # so that the run finds its data from any folder
        if values["data"].get(key):
            values["data"][key] = str(Path(values["data"][key]).expanduser().absolute())
    module, own, _ = values["model"]["name"].partition(":")
    if own and not all(part.isidentifier() for part in module.split(".")):
        raise UserError(
            f"name the model as MODULE:CLASS, with its file in --config-dir, not {module}"
        )
    return Config.from_plain(values | {"variants": {}})


def is_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def config_folders() -> list[Path]:
    """Those given with --config-dir, where the user's classes may lie beside their YAML files."""
    sources = HydraConfig.get().runtime.config_sources
    folders = [Path(source.path) for source in sources if source.provider == "command-line"]
    return [place for folder in folders for place in (folder, folder / "model")]
