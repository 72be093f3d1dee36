"""The options of `hsdp run --config`, and how they add to those of the program."""

import json
import os
from functools import cache
from typing import Any

from ...config import Config
from ...errors import HSDPError

#: Holds the options themselves, so that a worker needs no access to the file.
CONFIG_VARIABLE = "HSDP_RUN_CONFIG"
_PROGRAMS_OWN = "units", "ignored_params", "param_meshes"


def read_config(config: Config | str | os.PathLike[str]) -> str:
    """The value for `CONFIG_VARIABLE`. It refuses the keys that could have no effect."""
    if not isinstance(config, Config):
        config = Config.from_yaml(config)
    given, default = config.to_dict(), Config().to_dict()
    for key in _PROGRAMS_OWN:
        if given["hsdp"][key] and given["hsdp"][key] != default["hsdp"][key]:
            raise HSDPError(f"hsdp.{key}: the program's calls of fully_shard decide this. Remove the key.")
    if given.pop("optimizer") != default["optimizer"]:
        raise HSDPError(
            "optimizer: the program builds its own, so remove the section. If `hsdp plan` wrote this file, "
            "plan again with --no-optimizer-swap."
        )
    return json.dumps(given)


def use_config(config: Config | str | os.PathLike[str] | None) -> None:
    if config is not None:
        os.environ[CONFIG_VARIABLE] = read_config(config)


def current_config() -> Config:
    return _parsed(os.environ.get(CONFIG_VARIABLE) or "{}")


@cache
def _parsed(text: str) -> Config:
    return Config.from_dict(json.loads(text))


def model_options(config: Config) -> dict[str, Any]:
    """The arguments of `hsdp()` for a whole model. Each unit then brings its own dtypes and offload."""
    options = {name: value for name, value in config.hsdp if name not in _PROGRAMS_OWN}
    # Each parameter has been cut for this already, if its mesh has replicas.
    options["shard_over_replicas"] = False
    return options | {"activation_checkpoint": config.activation_checkpoint.options()}
