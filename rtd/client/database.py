"""A set of tables, wherever they are held."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import pyarrow as pa

from rtd.client.arguments import name_list, option_value, text
from rtd.client.reading import LazyRows
from rtd.client.session import Session
from rtd.client.table import Table
from rtd.client.transport import Document, Transport
from rtd.codecs.parameters import encode_parameters
from rtd.errors import InvalidInputError
from rtd.format.types import type_from_arrow

Columns: TypeAlias = pa.Schema | Mapping[str, Any] | Iterable[Mapping[str, Any]]
Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any] | None

RETRY_S = 60.0


class Database:
    """The tables that `rtd.connect` or `rtd.open` gives, for use in `async with`. Many tasks may share one."""

    def __init__(self, transport: Transport, retry_s: float) -> None:
        self._session = Session(transport, retry_s)
        self._tables: dict[str, Table] = {}

    async def __aenter__(self) -> Self:
        await self._session.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def table(self, name: str) -> Table:
        """A handle on `name` or `database.name`. Whether the table exists shows at its first use."""
        if name not in self._tables:
            self._tables[name] = Table(self._session, name)
        return self._tables[name]

    async def create_table(
        self,
        name: str,
        schema: Columns,
        *,
        primary_key: Sequence[str] = (),
        partition_by: Sequence[str] = (),
        options: Mapping[str, str | int | float | bool] | None = None,
    ) -> Table:
        """Create a table, or find it there with the same definition. `ConflictError` if it has another.

        `schema` is an Arrow or Polars schema, `{"id": "BIGINT"}` or `[{"name": "id", "type": "BIGINT"}]`.
        """
        definition = {
            "columns": _columns(schema),
            "primary_key": name_list(primary_key),
            "partition_by": name_list(partition_by),
            "options": {key: option_value(value) for key, value in (options or {}).items()},
        }
        await self._session.retry(lambda transport: transport.create(name, definition))
        self._tables.pop(name, None)
        return self.table(name)

    async def drop_table(self, name: str) -> None:
        """Delete a table and its files. It is never retried, since the name may by then be another table's."""
        await self._session.transport.drop(name)
        self._tables.pop(name, None)

    async def tables(self) -> list[str]:
        """Every table, as `database.name`, sorted."""
        return await self._session.retry(lambda transport: transport.tables())

    def sql(self, query: str, parameters: Parameters = None) -> LazyRows:
        """The result of one SELECT over fresh tables: await it for a table, or stream it with `async with`.

        `parameters` are the values of `?` and `$1` in a sequence, or those of `$name` in a mapping.
        """
        encoded = encode_parameters(parameters)
        return LazyRows(self._session, lambda transport: transport.sql(text("the query", query), encoded))

    async def execute(self, query: str, parameters: Parameters = None) -> int | None:
        """Run one statement that may write. Returns its number of rows, or None for one such as CREATE TABLE.

        It is never repeated while its outcome is unknown. After an `UnavailableError`, look before you run it again.
        """
        return (await self._session.execute(text("the query", query), parameters)).count


def _columns(schema: Columns) -> list[Document]:
    if isinstance(schema, pa.Schema):
        return [_column({"name": field.name, "type": field.type}, field.nullable) for field in schema]
    if isinstance(schema, Mapping):
        return [_column({"name": name, "type": kind}) for name, kind in schema.items()]
    if isinstance(schema, list | tuple) and all(isinstance(column, Mapping) for column in schema):
        return [_column(column) for column in schema]
    raise InvalidInputError(
        'a schema is an Arrow or Polars schema, {"id": "BIGINT"} or [{"name": "id", "type": "BIGINT"}]'
    )


def _column(column: Mapping[str, Any], nullable: bool = True) -> Document:
    kind = column.get("type")
    try:
        if type(kind).__module__.startswith("polars."):
            kind = _arrow_type(kind)
        if isinstance(kind, pa.DataType):
            kind = str(type_from_arrow(kind)) + ("" if nullable else " NOT NULL")
        elif not isinstance(kind, str | dict):
            raise InvalidInputError(f"{kind!r} is neither an Arrow type nor a type's name, such as 'BIGINT'")
    except InvalidInputError as error:
        raise type(error)(f"column {column.get('name')!r}: {error}") from None
    return {**column, "type": kind}


def _arrow_type(polars_type: Any) -> pa.DataType:
    import polars

    if polars_type == polars.Object:  # Arrow would get the objects' addresses.
        raise InvalidInputError("Polars's Object has no type in a table")
    return polars.Series(dtype=polars_type).to_arrow().type
