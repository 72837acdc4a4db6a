"""Loads a YAML file into a `Config`. Each error message names the file, the key and the correction."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from monitor.config.schema import Config
from monitor.errors import ConfigError

# Policy: limits on the input, which also stop the exponential expansion of nested anchors.
MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_DEPTH = 20
MAX_CONFIG_VALUES = 200_000
_MAX_REPORTED_ERRORS = 10  # Policy: keeps the message readable.
_VARIABLE_PATTERN = re.compile(r"\$(\$?)\{([A-Za-z_][A-Za-z0-9_]*)\}")

KeyPath = tuple[str | int, ...]


def load_config(path: Path, environment: Mapping[str, str] = os.environ) -> Config:
    """Raise ConfigError for any invalid input. `environment` supplies the values of `${NAME}` references."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. `recall-monitor init URL` writes a config.") from None
    try:
        if len(content) > MAX_CONFIG_BYTES:
            raise ConfigError(f"a config may contain at most {MAX_CONFIG_BYTES:,} bytes")
        tree = _YamlParser(environment).parse_document(content)
        return Config.model_validate(tree, context={"base_directory": path.absolute().parent})
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except ValidationError as error:
        # Unknown keys come first, because a misspelt key also causes a missing-key error.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise ConfigError(
            "\n".join(f"{path}: {_format_validation_error(problem)}" for problem in problems[:_MAX_REPORTED_ERRORS])
        ) from None


class _YamlParser:
    """Parses every scalar as a string, so that only the schema determines what `no`, `1e-3` or `010` means."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._value_count = 0

    def parse_document(self, content: bytes) -> dict[str, Any]:
        try:
            root = yaml.compose(content, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            # Report only the line number, because the line can contain a password.
            mark = error.problem_mark or error.context_mark
            problem = re.sub(r"'[^']{3,}'", "", error.problem or "").strip()
            raise ConfigError(
                f"line {mark.line + 1 if mark else 1}: not valid YAML ({problem}). "
                "Indent with spaces, and put quotes around a value with special characters"
            ) from None
        except yaml.YAMLError:
            raise ConfigError("not a text file in UTF-8; save it as UTF-8") from None
        except RecursionError:
            raise ConfigError(f"nested more than {MAX_CONFIG_DEPTH} deep") from None
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError("expected the keys `sources` and `models`; `recall-monitor init URL` writes them")
        return self._parse_mapping(root, ())

    def _parse_node(self, node: yaml.Node, path: KeyPath) -> Any:
        self._value_count += 1
        if len(path) > MAX_CONFIG_DEPTH:
            raise ConfigError(f"{_format_key_path(path[:4])}: nested more than {MAX_CONFIG_DEPTH} deep")
        if self._value_count > MAX_CONFIG_VALUES:
            raise ConfigError(f"a config may contain at most {MAX_CONFIG_VALUES:,} values, with its anchors expanded")
        if isinstance(node, yaml.MappingNode):
            return self._parse_mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self._parse_node(item, (*path, index)) for index, item in enumerate(node.value)]
        if node.tag.endswith(":null"):
            return None
        return _VARIABLE_PATTERN.sub(lambda match: self._expand_variable(match, path), node.value)

    def _parse_mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key, value in node.value:
            location = f"{_format_key_path(path)} (line {key.start_mark.line + 1})"
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{location}: a key must be a plain name")
            if key.tag.endswith(":merge"):
                bases = self._parse_node(value, (*path, "<<"))
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise ConfigError(f"{location}: `<<` needs the anchor of a block of keys")
                    inherited = base | inherited
            elif key.value in explicit:
                raise ConfigError(f"{location}: `{key.value}` is given twice; keep one")
            elif path or not key.value.startswith("x-"):  # top-level `x-` keys only define anchors
                explicit[key.value] = self._parse_node(value, (*path, key.value))
        return {key: value for key, value in (inherited | explicit).items() if value is not None}

    def _expand_variable(self, match: re.Match[str], path: KeyPath) -> str:
        escaped, name = match.groups()
        if escaped:
            return f"${{{name}}}"
        if name not in self._environment:
            raise ConfigError(f"{_format_key_path(path)}: the environment variable {name} is not set; set it")
        return self._environment[name]


def _format_key_path(path: KeyPath) -> str:
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return text.lstrip(".").replace(".threshold_steps", ".threshold") or "top level"


def _format_validation_error(problem: ErrorDetails) -> str:
    path, error_type = problem["loc"], problem["type"]
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error_type == "extra_forbidden":
        keys = _get_valid_keys(path[:-1])
        close_matches = difflib.get_close_matches(str(path[-1]).lower(), keys, n=1)
        hint = f"did you mean `{close_matches[0]}`?" if close_matches else f"the keys here are {', '.join(keys)}"
        message = f"unknown key; {hint}"
    elif error_type == "missing":
        message = "is missing; add it"
    elif error_type in ("model_type", "dict_type"):
        message = "should be a block of `key: value` lines"
    elif error_type == "too_long":
        message = f"may contain at most {problem['ctx']['max_length']:,} entries"
    elif error_type == "float_parsing":
        message = "should be a plain number, such as 1000 or 0.05"
    return f"{_format_key_path(path)}: {message}" if path else message


def _find_section_types(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _find_section_types(argument)


def _get_valid_keys(path: KeyPath) -> list[str]:
    """Return the keys that the section at `path` accepts."""
    section: type[BaseModel] = Config
    is_entry_name = False  # the path element after `models` or `sources` is user-defined, not a field
    for part in path:
        if isinstance(part, str) and not is_entry_name and part in section.model_fields:
            is_entry_name = section is Config and part in ("models", "sources")
            section = next(_find_section_types(section.model_fields[part].annotation), section)
        else:
            is_entry_name = False
    return [field.alias or name for name, field in section.model_fields.items() if name != "threshold_steps"]
