"""The keys of a Kafka source."""

import base64
import re
from collections.abc import Iterable
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from rtd.codecs.decoding import ReadOptions
from rtd.lake.catalog import full_name
from rtd.sources.debezium import EventOptions
from rtd.sources.source import SourceSettings

_PASSED = re.compile(r"(sasl|ssl|socket|client|broker\.address|enable\.ssl)\..+|security\.protocol|group\.id")
# These would let whoever may add a source run code of their choice in the daemon.
_RUNS_CODE = re.compile(r"sasl\.kerberos\.(kinit\.cmd|keytab|principal)|ssl\.engine.*|ssl\.providers")
_PUBLIC = re.compile(r"security\.protocol|sasl\.mechanisms?|.*\.location|(group|client|socket|broker|enable)\..*")
_DEBEZIUM_ONLY = {"decimal_mode", "binary_mode", "time_unit", "placeholder", "ignore_truncates"}
_REGISTRY_SECRETS = ("basic.auth.user.info", "bearer.auth.token", "ssl.key.password")
_REGISTRY_KEYS = (
    "url",
    *_REGISTRY_SECRETS,
    "bearer.auth.logical.cluster",
    "bearer.auth.identity.pool.id",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
)
# A URL is shown in messages, so it may have neither a user nor a query.
_REGISTRY_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w.~%:/-]*)?", re.ASCII)
_TableName = Annotated[str, AfterValidator(full_name)]


class KafkaSettings(SourceSettings):
    servers: str = Field(pattern=r"^[\w.:\[\]-]+(, ?[\w.:\[\]-]+)*$")
    topics: dict[str, _TableName] = Field(min_length=1)
    """The table of each topic."""
    format: Literal["debezium", "json", "avro"]
    dead_letter: _TableName | None = None
    epoch: int = Field(0, ge=0, lt=2**31)
    properties: dict[str, str | bool | int] = Field({}, repr=False)
    registry: dict[str, str] = Field({}, repr=False)
    """How to reach the schema registry, under the names that Confluent's clients use. Without it no Avro is read."""
    evolve: bool = False

    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None

    decimal_mode: str | None = None
    binary_mode: str | None = None
    time_unit: str | None = None
    time_zone: str | None = None
    placeholder: str = EventOptions.placeholder
    ignore_unknown: bool = False
    ignore_truncates: bool = False

    @property
    def event_options(self) -> EventOptions:
        return EventOptions(**{field.name: getattr(self, field.name) for field in fields(EventOptions)})

    @property
    def read_options(self) -> ReadOptions:
        """How plain records are read."""
        return ReadOptions(
            decimal=self.decimal,
            date_order=self.date_order,
            time_zone=self.time_zone,
            ignore_unknown=self.ignore_unknown,
            settles=False,
        )

    def driver_properties(self, name: str) -> dict[str, Any]:
        """What each of librdkafka's clients needs to reach the brokers for the source of this name."""
        # Whatever the driver would log as a fault is also raised, or passed to a callback.
        return {"client.id": f"rtd-{name}", **self.properties, "bootstrap.servers": self.servers, "log_level": 0}

    def secrets(self) -> Iterable[str]:
        hidden = [str(value) for key, value in self.properties.items() if not _PUBLIC.fullmatch(key)]
        hidden += [self.registry[key] for key in _REGISTRY_SECRETS if key in self.registry]
        if user_info := self.registry.get("basic.auth.user.info"):
            hidden += [user_info.partition(":")[2], base64.b64encode(user_info.encode()).decode()]
        return hidden

    @field_validator("topics")
    @classmethod
    def _check_topics(cls, topics: dict[str, str]) -> dict[str, str]:
        for topic in topics:
            if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
                raise ValueError(f"{topic[:80]!r} is not a topic's name")
        return topics

    @field_validator("properties")
    @classmethod
    def _check_properties(cls, properties: dict[str, str | bool | int]) -> dict[str, str | bool | int]:
        for key in properties:
            if _RUNS_CODE.fullmatch(key):
                raise ValueError(f"{key[:80]} is refused, since it can run a program")
            if not _PASSED.fullmatch(key):
                raise ValueError(f"{key[:80]} is not passed on; security.protocol, sasl.*, ssl.* and client.* are")
        return properties

    @field_validator("registry")
    @classmethod
    def _check_registry(cls, registry: dict[str, str]) -> dict[str, str]:
        for key, value in registry.items():
            if key not in _REGISTRY_KEYS:
                raise ValueError(f"{key[:80]} is not passed on; {', '.join(_REGISTRY_KEYS)} are")
            if key.startswith("bearer.") and not re.fullmatch(r"[!-~]+", value):
                raise ValueError(f"{key} must be printable ASCII, without spaces or line breaks")
        if registry and not all(_REGISTRY_URL.fullmatch(url.strip()) for url in registry.get("url", "").split(",")):
            raise ValueError("url must be like https://host:8081/path; give a password as basic.auth.user.info")
        if ":" not in registry.get("basic.auth.user.info", ":"):
            raise ValueError("basic.auth.user.info must be user:password")
        if {"basic.auth.user.info", "bearer.auth.token"} <= registry.keys():
            raise ValueError("give basic.auth.user.info or bearer.auth.token, but not both")
        return registry

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.dead_letter in self.topics.values():
            raise ValueError("dead_letter: must be a table of its own")
        if self.decimal and self.format != "json":
            raise ValueError('decimal: needs format = "json"')
        if self.format == "avro" and not self.registry:
            raise ValueError('registry: must be given with format = "avro"')
        if self.format == "json" and self.registry:
            raise ValueError('registry: needs format = "avro" or "debezium"')
        if self.evolve and not self.registry:
            raise ValueError("evolve: follows Avro's schemas, so it needs a registry")
        if self.evolve and self.ignore_unknown:
            raise ValueError("evolve: adds the columns that ignore_unknown leaves out; give only one of the two")
        options = self.event_options
        for key in sorted(_DEBEZIUM_ONLY) if self.format != "debezium" else ():
            if getattr(options, key) != getattr(EventOptions, key):
                raise ValueError(f'{key}: needs format = "debezium"')
        return self
