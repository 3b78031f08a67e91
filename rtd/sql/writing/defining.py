"""Carrying out the statements that create, alter, empty and drop tables."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from rtd.access import Scope
from rtd.engine import Table
from rtd.errors import ConflictError, CorruptionError, InvalidInputError, TooLargeError, UnsupportedError
from rtd.format.definition import TableDefinition, column_json
from rtd.format.types import Field, type_from_arrow
from rtd.lake.catalog import full_name
from rtd.sql.names import NoTableError, find_table, folded
from rtd.sql.statement import ConstraintError, Guard, Reference, Result, StatementError
from rtd.sql.writing import syntax
from rtd.sql.writing.assignment import column_name, conformed, find_columns, find_name
from rtd.sql.writing.errors import RefusedError, syntax_error
from rtd.sql.writing.execution import Execution
from rtd.sql.writing.tokens import spelled


async def define(statement: syntax.TableStatement, execution: Execution, guard: Guard | None) -> Result:
    if not (isinstance(statement, syntax.CreateTable) and statement.query and statement.with_data):
        execution.caller.before_commit()
    match statement:
        case syntax.CreateTable():
            return await _create_table(statement, execution)
        case syntax.AlterTable():
            return await _alter_table(statement, execution, guard)
        case syntax.DropTable():
            return await _drop_table(statement, execution)
        case syntax.CreateSchema():
            return await _create_schema(statement, execution)
        case syntax.Truncate():
            table = await find_table(execution.engine, statement.table, execution.caller, Scope.WRITE)
            if guard:
                guard.check_rows(table.name, execution.caller.grant)
            await table.jobs.delete_where("true")
            return Result("TRUNCATE TABLE")
        case syntax.CreateIndex():
            # An index that is not unique changes no answer, and pandas asks for one by default.
            table = await find_table(execution.engine, statement.table, execution.caller, Scope.ADMIN)
            find_columns(table.schema, statement.columns)
            return Result.skipped("CREATE INDEX", "rtd keeps no indexes, so none was created")


async def _create_table(create: syntax.CreateTable, execution: Execution) -> Result:
    name = _new_name(create.table, execution)
    execution.caller.grant.check_name(Scope.ADMIN, name)
    command = "CREATE TABLE AS" if create.query else "CREATE TABLE"
    count = None
    is_new = await _find(execution, (name,), Scope.READ) is None
    try:
        if is_new and create.query:
            count = await _create_filled(name, create, execution)
        elif is_new:
            is_new = await execution.engine.create_table(name, _definition(create, create.fields))
    except ConflictError:
        if await _find(execution, (name,), Scope.READ) is None:
            raise
        is_new = False  # Another statement was quicker.
    if not is_new and not create.if_not_exists:
        raise ConstraintError(f"table {name} exists already", "42P07")
    if not is_new:
        return Result.skipped(command, f"table {name} exists already, and stays as it is")
    key_name = f"{name.partition('.')[2]}_pkey"
    is_renamed = create.key_name not in (None, key_name)
    return Result(command, count, notice=f"the primary key is called {key_name}" if is_renamed else None)


def _new_name(reference: Reference, execution: Execution) -> str:
    name = ".".join(reference)
    if "." not in name:
        if not execution.caller.search_path:
            raise StatementError(f"the search path is empty, so name the database of {name}", "3F000")
        name = f"{execution.caller.search_path[0]}.{name}"
    return full_name(name)


async def _find(execution: Execution, reference: Reference, needed: Scope) -> Table | None:
    try:
        return await find_table(execution.engine, reference, execution.caller, needed)
    except NoTableError:
        return None


def _definition(create: syntax.CreateTable, fields: Sequence[Field]) -> TableDefinition:
    names: list[str] = []
    for field in fields:
        _check_unused(field.name, names)
        names.append(field.name)
    primary_key = tuple(column_name(name, names) for name in create.primary_key)
    partition_by = tuple(column_name(name, names) for name in create.partition_by)
    definition = TableDefinition(tuple(fields), primary_key, partition_by, create.options)
    with _as_invalid_definition():
        definition.to_schema("", 0)
    return definition


@contextmanager
def _as_invalid_definition() -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, TooLargeError):
        raise
    except InvalidInputError as error:
        raise StatementError(str(error), "42P16") from None


def _check_unused(name: str, names: Sequence[str]) -> None:
    if folded(name) in map(folded, names):
        raise StatementError(f"there is a column {name!r} already", "42701")


async def _create_filled(name: str, create: syntax.CreateTable, execution: Execution) -> int | None:
    engine = execution.engine
    query = spelled(create.query)
    if not create.with_data:
        if not await engine.create_table(name, _definition_for(create, await execution.describe(query))):
            raise ConflictError(f"table {name} exists already")
        return None
    async with execution.open(query) as rows:
        definition = _definition_for(create, rows.schema)
        schema = definition.to_schema("", 0)

        async def batches() -> AsyncIterator[pa.RecordBatch]:
            async for batch in rows:
                columns = dict(zip(schema.by_name, batch.columns, strict=True))
                yield await engine.runtime.compute(partial(conformed, columns, batch.num_rows, schema), batch.nbytes)
            execution.caller.before_commit()

        return await engine.create_filled(name, definition, batches())


def _definition_for(create: syntax.CreateTable, columns: pa.Schema) -> TableDefinition:
    if len(create.query_names) > len(columns):
        raise syntax_error(f"{len(create.query_names)} names are given for the query's {len(columns)} columns")
    fields = []
    for name, column in zip([*create.query_names, *columns.names[len(create.query_names) :]], columns, strict=True):
        try:
            fields.append(Field(-1, name, type_from_arrow(column.type)))
        except UnsupportedError:
            raise RefusedError(f"the type {column.type} of column {name!r}", "cast it in the query") from None
    return _definition(create, fields)


async def _alter_table(alter: syntax.AlterTable, execution: Execution, guard: Guard | None) -> Result:
    try:
        table = await find_table(execution.engine, alter.table, execution.caller, Scope.ADMIN)
    except NoTableError as error:
        if not alter.if_exists:
            raise
        return Result.skipped("ALTER TABLE", str(error))
    names = list((await table.changeable()).schema.by_name)
    changes = [change for alteration in alter.alterations for change in _changes(alteration, names)]
    if not changes:
        return Result.skipped("ALTER TABLE", f"table {table.name} is as the statement asks already")
    if guard:
        guard.check_alter(table.name, changes, execution.caller.grant)
    with _as_invalid_definition():
        await table.alter(changes)
    return Result("ALTER TABLE")


def _changes(alteration: syntax.Alteration, names: list[str]) -> Iterator[dict[str, Any]]:
    """The changes in the form of `Table.alter`. `names` are the table's columns, and are kept up to date."""
    match alteration:
        case syntax.AddColumn(column, if_not_exists):
            if not (if_not_exists and find_name(column.name, names)):
                _check_unused(column.name, names)
                names.append(column.name)
                yield {"add": column_json(column)}
        case syntax.DropColumn(name, if_exists):
            if not if_exists or find_name(name, names):
                name = column_name(name, names)
                names.remove(name)
                yield {"drop": name}
        case syntax.RenameColumn(name, new_name):
            name = column_name(name, names)
            names.remove(name)
            _check_unused(new_name, names)
            names.append(new_name)
            yield {"rename": {"from": name, "to": new_name}}
        case syntax.RetypeColumn(name, kind):
            yield {"retype": {"name": column_name(name, names), "type": kind.to_json()}}
        case syntax.ChangeOptions(values):
            for key, value in values.items():
                yield {"reset": key} if value is None else {"set": {"option": key, "value": value}}


async def _drop_table(drop: syntax.DropTable, execution: Execution) -> Result:
    try:
        name = (await find_table(execution.engine, drop.table, execution.caller, Scope.ADMIN)).name
    except NoTableError as error:
        if not drop.if_exists:
            raise
        return Result.skipped("DROP TABLE", str(error))
    except (UnsupportedError, CorruptionError):
        # A table that cannot be opened can still be dropped, if there is no doubt which one is meant.
        if len(drop.table) == 1 and len(execution.caller.search_path) > 1:
            raise
        name = _new_name(drop.table, execution)
        execution.caller.grant.check(Scope.ADMIN, name)
    await execution.engine.drop_table(name)
    return Result("DROP TABLE")


async def _create_schema(create: syntax.CreateSchema, execution: Execution) -> Result:
    grant = execution.caller.grant
    database = full_name(f"{create.name}.table").partition(".")[0]
    grant.check_name(Scope.ADMIN, f"{database}.*")
    databases = {"default", *(name.partition(".")[0] for name in await execution.engine.list_tables())}
    if database not in databases:
        return Result.skipped("CREATE SCHEMA", f"the database {database} comes to exist with its first table")
    if not create.if_not_exists:
        raise ConstraintError(f"the database {database} exists already", "42P06")
    return Result.skipped("CREATE SCHEMA", f"the database {database} exists already")
