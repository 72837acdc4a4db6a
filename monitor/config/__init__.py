"""The YAML config: its pydantic schema and its loader."""

from monitor.config.loader import load_config
from monitor.config.model import Model, ModelSpec
from monitor.config.schema import Config, Source

__all__ = ["Config", "Model", "ModelSpec", "Source", "load_config"]
