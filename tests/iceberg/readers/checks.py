"""Comparing what Iceberg's readers get with what rtd holds."""

from dataclasses import replace

import pyarrow.compute as pc

from tests.support.iceberg_readers import Scan, plain_rows

_COMPARISONS = {"=": pc.equal, "<": pc.less, ">": pc.greater}


async def scan_of(table, **arguments):
    return Scan((await table.describe())["iceberg"]["location"], **arguments)


def matching(rows, where):
    if where is None:
        return rows
    column = rows[where.column]
    if where.value is None:
        return rows.filter(column.is_null() if where.operator == "is null" else column.is_valid())
    return rows.filter(_COMPARISONS[where.operator](column, where.value))


def check_rows(readers, scan, rows, where=None):
    """Each reader gives just those of `rows` that meet the condition."""
    expected = plain_rows(matching(rows, where))
    for name, reader in readers.items():
        assert plain_rows(reader.read(replace(scan, where=where))) == expected, f"{name} is wrong, where {where}"


def check_count(readers, scan, rows, where=None):
    counts = {name: reader.count(replace(scan, where=where)) for name, reader in readers.items()}
    assert counts == dict.fromkeys(readers, len(matching(rows, where)))


def without(readers, *names):
    return {name: reader for name, reader in readers.items() if name not in names}
