"""The keys of a Kafka source."""

import re
from collections.abc import Iterable
from dataclasses import fields
from typing import Annotated, Literal, Self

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
_TableName = Annotated[str, AfterValidator(full_name)]


class KafkaSettings(SourceSettings):
    servers: str = Field(pattern=r"^[\w.:\[\]-]+(, ?[\w.:\[\]-]+)*$")
    topics: dict[str, _TableName] = Field(min_length=1)
    """The table of each topic."""
    format: Literal["debezium", "json"]
    dead_letter: _TableName | None = None
    epoch: int = Field(0, ge=0, lt=2**31)
    properties: dict[str, str | bool | int] = Field({}, repr=False)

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
        """How records of plain JSON are read."""
        return ReadOptions(
            decimal=self.decimal,
            date_order=self.date_order,
            time_zone=self.time_zone,
            ignore_unknown=self.ignore_unknown,
            settles=False,
        )

    def secrets(self) -> Iterable[str]:
        return [str(value) for key, value in self.properties.items() if not _PUBLIC.fullmatch(key)]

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

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.dead_letter in self.topics.values():
            raise ValueError("dead_letter: must be a table of its own")
        if self.decimal and self.format != "json":
            raise ValueError('decimal: needs format = "json"')
        options = self.event_options
        for key in sorted(_DEBEZIUM_ONLY) if self.format != "debezium" else ():
            if getattr(options, key) != getattr(EventOptions, key):
                raise ValueError(f'{key}: needs format = "debezium"')
        return self
