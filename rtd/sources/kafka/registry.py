"""A schema registry with Confluent's API, asked through confluent-kafka's client, with rtd's errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING
from uuid import UUID

from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError, UnavailableError, UnsupportedError
from rtd.sources.kafka.avro_schemas import AvroSchema
from rtd.sources.kafka.settings import KafkaSettings

if TYPE_CHECKING:
    from confluent_kafka.schema_registry import Schema

SchemaId = int | UUID

TIMEOUT_S = 5.0
_SCHEMAS_KEPT = 1024
_REFERENCES_MAX = 100
_MESSAGE_CHARS_MAX = 300
# The registry has no such subject, version or schema. Any other 404 comes from a wrong URL or a proxy.
_UNKNOWN_CODES = (40401, 40402, 40403)


class SchemaRegistry:
    """Every call blocks, the constructor too, so callers put them in a thread, one at a time."""

    def __init__(self, settings: KafkaSettings) -> None:
        # The client takes half a second to import, and a source of JSON needs neither it nor its dependencies.
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient
        except ModuleNotFoundError as error:
            raise UnsupportedError(f"registry: {error.name} is missing; run pip install 'rtd-lake[kafka]'") from None

        self._settings = settings
        self._url = settings.registry["url"]
        # The source has a back-off of its own.
        properties: dict[str, object] = {"timeout": TIMEOUT_S, "max.retries": 0}
        if "bearer.auth.token" in settings.registry:
            properties |= {"bearer.auth.credentials.source": "STATIC_TOKEN", "bearer.auth.logical.cluster": ""}
        if "ssl.certificate.location" in settings.registry:
            properties["ssl.key.password"] = ""  # Without one, OpenSSL would ask for it at the terminal.
        try:
            self._client = SchemaRegistryClient({**properties, **settings.registry})
        except (ValueError, OSError) as error:
            hint = "; check the files of ssl.* and their password" if isinstance(error, OSError) else ""
            raise InvalidInputError(settings.redact(f"registry: {error}{hint}")) from None
        self.schema = lru_cache(_SCHEMAS_KEPT)(self._fetch)
        """The schema with an id. An `InvalidInputError` means that its records cannot be read, however often tried."""

    def close(self) -> None:
        self._client.close()

    def _fetch(self, schema_id: SchemaId) -> AvroSchema:
        try:
            with self._translated("it"):
                if isinstance(schema_id, UUID):
                    schema = self._client.get_schema_by_guid(str(schema_id))
                else:
                    schema = self._client.get_schema(schema_id)
            return AvroSchema(self._texts(schema, set()), is_plain=self._settings.format == "avro")
        except InvalidInputError as error:
            raise placed(error, f"schema {schema_id}") from None

    def _texts(self, schema: "Schema", seen: set[tuple[str, int]]) -> list[str]:
        """The texts of the references that are not yet `seen`, each after its own, and then the schema's text."""
        _check_readable(schema)
        if not isinstance(schema.schema_str, str):
            raise self._unavailable("its answer has no schema")
        texts = []
        for reference in schema.references or ():
            subject = str(reference.subject)
            version = reference.version or -1
            if (subject, version) in seen:
                continue
            seen.add((subject, version))
            if len(seen) > _REFERENCES_MAX:
                raise UnsupportedError(f"it has more than {_REFERENCES_MAX} references")
            with self._translated(f"its reference to version {version} of {subject}"):
                referred = self._client.get_version(subject, version, deleted=True).schema
            texts += self._texts(referred, seen)
        return [*texts, schema.schema_str]

    @contextmanager
    def _translated(self, wanted: str) -> Iterator[None]:
        from confluent_kafka.schema_registry import SchemaRegistryError

        try:
            yield
        except SchemaRegistryError as error:
            if error.error_code in _UNKNOWN_CODES:
                problem = f"the registry at {self._url} does not know {wanted}; is that the one that the producer uses?"
                raise InvalidInputError(problem) from None
            raise self._unavailable(f"HTTP {error.http_status_code}: {error.error_message}") from None
        except Exception as error:
            # The client passes on the errors of its HTTP library, and whatever an answer of another shape causes.
            raise self._unavailable(f"{type(error).__name__}: {error}") from None

    def _unavailable(self, problem: str) -> UnavailableError:
        shown = self._settings.redact(problem)[:_MESSAGE_CHARS_MAX]
        return UnavailableError(f"the schema registry at {self._url}: {shown}")


def _check_readable(schema: "Schema") -> None:
    if schema.schema_type not in (None, "AVRO"):
        raise UnsupportedError(f"its type is {schema.schema_type}, and rtd reads only Avro with a registry")
    # Such a rule may have encrypted some fields, which would be stored as if the ciphertext were their value.
    rules = schema.rule_set
    for rule in [*(rules.domain_rules or ()), *(rules.encoding_rules or ())] if rules else ():
        if rule.kind == "TRANSFORM" and rule.mode in ("READ", "WRITEREAD") and not rule.disabled:
            raise UnsupportedError(f"its readers must apply the rule {rule.name} ({rule.type}), which rtd cannot")
