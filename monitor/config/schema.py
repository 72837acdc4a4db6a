"""The top level of the config, and its JSON Schema."""

from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from pydantic.json_schema import GenerateJsonSchema

from monitor.config.daemon import Notify, Server, State
from monitor.config.database import DatabaseAddress
from monitor.config.model import Model
from monitor.config.values import Interval, Name, Section, Timezone
from monitor.errors import ConfigError

MAX_MODELS = 1000  # Policy: also limits the number of sources.
_WAREHOUSE_BACKENDS = ("trino", "clickhousedb")


class Source(DatabaseAddress):
    timezone: Timezone = "UTC"
    """The time zone of timestamps that have no UTC offset."""
    timeout: Interval = timedelta(minutes=10)
    """The timeout of one query."""
    audit_share: float = Field(0.05, ge=0, le=1)
    """The maximum fraction of time spent on audit queries, over all models of the source. 0 disables audits."""

    @property
    def default_interval(self) -> timedelta:
        return timedelta(minutes=15 if self.resolved_url.get_backend_name() in _WAREHOUSE_BACKENDS else 1)


class Config(Section):
    sources: Annotated[dict[Name, Source], Field(min_length=1, max_length=MAX_MODELS)]
    """The databases to read, by name."""
    state: State = Field(default={}, validate_default=True)
    """The daemon's state store."""
    server: Server = Server()
    """The daemon's HTTP server."""
    notify: Notify = Notify()
    """The receivers of notifications."""
    models: Annotated[dict[Name, Model], Field(min_length=1, max_length=MAX_MODELS)]
    """The classifiers to monitor, by name."""

    def get_tick_interval(self, model: Model) -> timedelta:
        return model.every or self.sources[model.source].default_interval

    def select_models(self, name: str | None) -> dict[str, Model]:
        """Return the model `name`, or all models if `name` is None."""
        if name is None:
            return self.models
        if name not in self.models:
            raise ConfigError(f"The config has no model {name!r}. It has: {', '.join(self.models)}.")
        return {name: self.models[name]}

    @model_validator(mode="after")
    def _validate_source_names(self) -> Self:
        for name, model in self.models.items():
            if model.source not in self.sources:
                raise ValueError(
                    f"models.{name}.source: {model.source!r} is not under `sources`; "
                    f"use one of: {', '.join(self.sources)}"
                )
        return self


class _SchemaGenerator(GenerateJsonSchema):
    def tuple_schema(self, schema: Any) -> dict[str, Any]:
        """Accept a single value instead of a list, as `OneOrMore` does."""
        list_schema = super().tuple_schema(schema)
        return {"anyOf": [list_schema, list_schema["items"]]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """Omit defaults, which pydantic would not serialize in config syntax."""
        return self.generate_inner(schema["schema"])


def build_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of the config, including the shorthands that `mode="before"` validators expand."""
    schema = Config.model_json_schema(schema_generator=_SchemaGenerator)
    sections = schema["$defs"]

    def add_alternative(section: str, key: str, alternative: dict[str, Any]) -> None:
        declared = sections[section]["properties"][key]
        sections[section]["properties"][key] = {
            "description": declared.pop("description"),
            "anyOf": [declared, alternative],
        }

    add_alternative("Model", "threshold", sections["Model"]["properties"].pop("threshold_steps")["anyOf"][0])
    add_alternative("Model", "classes", {"type": "array", "items": {"type": ["string", "number"]}})
    add_alternative("Outcomes", "missing", {"enum": ["unknown", "negative"]})
    add_alternative("Training", "effective_prior", {"const": "balanced"})
    for key in sections["Notify"]["properties"]:
        add_alternative("Notify", key, {"type": ["string", "array"], "items": {"type": "string"}})
    return {
        "$schema": _SchemaGenerator.schema_dialect,
        **schema,
        "title": "recall-monitor",
        "patternProperties": {"^x-": {}},
    }
