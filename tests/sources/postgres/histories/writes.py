"""Steps that change rows. A step takes the application, and may raise `Refused`."""

from tests.sources.postgres.histories.values import UNFIT, number_from, value

_ROW = number_from("r")


def fill(app, table, *, partition=None, count=None):
    """Insert rows. `partition` is the column and the values that they must have, if the table does not tell."""
    keys = app.new_keys(count or app.choose([1, 1, 3, 8]))
    reuses = app.maybe(0.15)
    first = app.chance.randint(1, keys.start) if reuses else keys.start
    by, places = partition or (table.root.partitioned_by, table.partition_values)
    values = {}
    for column in table.stored:
        if column.name == by:
            values[column] = _one_of(app, places, "n")
        elif column.is_key or column.is_required:
            values[column] = value(column.type, "n")
        elif column.type == "text" and app.maybe(0.2):
            values[column] = "large(n)"
        elif not values or app.maybe(0.9):
            values[column] = value(column.type, "nullif(n, n / 5 * 5)")
    app.run(
        f"INSERT INTO {table} ({', '.join(map(str, values))}) SELECT {', '.join(values.values())}"
        f" FROM generate_series({first}, {first + len(keys) - 1}) n{' ON CONFLICT DO NOTHING' * reuses}"
    )


def change(app, table):
    """Any write to this table."""
    app.choose([fill, fill, _update, _update, _delete])(app, table)


def insert(app):
    fill(app, app.pick())


def insert_many(app):
    fill(app, app.pick(), count=200)


def update(app):
    _update(app, app.pick())


def delete(app):
    _delete(app, app.pick())


def update_key(app):
    table = app.pick()
    _set(app, table, app.choose(column for column in _free_columns(table) if column.is_key))


def update_around_toast(app):
    """PostgreSQL does not send a large value that an update leaves alone."""
    table = app.pick(_texts)
    text = app.choose(_texts(table))
    app.run(f"UPDATE {table} r SET {text} = large({_ROW}){_some_rows(app)}")
    for _ in range(app.choose([1, 2])):
        _set(app, table, app.choose(column for column in _free_columns(table) if column != text))


def move_between_partitions(app):
    table = app.pick(lambda table: table.partitioned_by)
    column = app.choose(column for column in table.stored if column.name == table.partitioned_by)
    app.run(f"UPDATE {table} r SET {column} = {_one_of(app, table.partition_values, _ROW)}{_some_rows(app)}")


def write_unfit_value(app):
    """The table may be stale while it has the value, and must recover once the value is gone."""
    table = app.pick(lambda table: any(column.type in UNFIT for column in table.stored))
    column = app.choose(column for column in table.stored if column.type in UNFIT)
    app.run(f"UPDATE {table} r SET {column} = '{UNFIT[column.type]}'{_some_rows(app)}")
    if app.maybe():
        app.pause(app.choose([0, 1]))
        app.run(f"DELETE FROM {table} WHERE {column} = '{UNFIT[column.type]}'")


def truncate(app):
    table = app.pick()
    app.run(f"TRUNCATE {'ONLY ' * (not table.partitioned_by and app.maybe(0.3))}{table}")
    if app.maybe():
        fill(app, table)


def _update(app, table):
    columns = _free_columns(table)
    _set(app, table, app.choose([column for column in columns if not column.is_key] or columns))


def _delete(app, table):
    app.run(f"DELETE FROM {table} r WHERE ({_ROW}) % 3 = {app.choose(range(3))}")


def _set(app, table, column):
    new = "NULL" if not column.is_required and app.maybe(0.1) else value(column.type, _ROW)
    app.run(f"UPDATE {table} r SET {column} = {new}{_some_rows(app)}")


def _some_rows(app):
    return f" WHERE ({_ROW}) % {app.choose([1, 2, 2, 4])} = 0"


def _one_of(app, values, number):
    app.choose(values)  # It refuses the step if there are none.
    return f"(ARRAY{values})[1 + ({number}) % {len(values)}]"


def _free_columns(table):
    return [column for column in table.stored if column.name != table.root.partitioned_by]


def _texts(table):
    return [column for column in table.stored if column.type == "text" and not column.is_key]


STEPS = {insert: 10, update: 10, delete: 5, update_key: 4, update_around_toast: 4, move_between_partitions: 3}
"""The writes that the stream carries, with their weights."""
RARE_STEPS = {insert_many: 1, truncate: 3, write_unfit_value: 1}
