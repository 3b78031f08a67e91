"""Steps that migrate whole tables: their names, keys, storage, partitions and children."""

from tests.sources.postgres.histories.application import UNMIRRORED
from tests.sources.postgres.histories.catalog import quote
from tests.sources.postgres.histories.columns import SECRET
from tests.sources.postgres.histories.values import KEY_TYPES, TYPES
from tests.sources.postgres.histories.writes import change, fill

_SHAPES = ("keyed", "keyed", "keyed", "keyless", "partitioned", "partitioned")


def create(app, name, *, has_secret=False):
    """Create a table and give it rows."""
    shape = app.choose(_SHAPES)
    columns = [f"id {app.choose(KEY_TYPES)} NOT NULL"]
    columns += [f"{column} {app.choose(TYPES)}" for column in "abcd"[: app.chance.randint(2, 4)]]
    columns += [f"{SECRET} text"] * has_secret
    if app.maybe(0.3):
        app.chance.shuffle(columns)
    has_generated = app.maybe(0.2)
    columns += ["e integer GENERATED ALWAYS AS (1) STORED"] * has_generated
    if shape == "partitioned":
        columns += ["part integer NOT NULL"] + ["PRIMARY KEY (id, part)"] * app.maybe(0.85)
        app.run(f"CREATE TABLE {name} ({', '.join(columns)}) PARTITION BY LIST (part)")
        for _ in range(2):
            _create_partition(app, app.table(name))
    else:
        columns += ["PRIMARY KEY (id)"] * (shape == "keyed")
        app.run(f"CREATE TABLE {name} ({', '.join(columns)})")
        # On 18 a mirror rightly refuses to start with both. Other steps bring them together later.
        if not has_generated and app.maybe(0.15 if shape == "keyed" else 0.5):
            app.run(f"ALTER TABLE {name} REPLICA IDENTITY FULL")
    fill(app, app.table(name), count=8)
    if shape != "partitioned" and app.maybe(0.08):
        _create_child(app, name)


def create_table(app):
    create(app, f"{app.schema}.{app.free_table_name()}")


def create_table_as(app):
    app.run(f"CREATE TABLE {app.schema}.{app.free_table_name()} AS {_select(app.pick())}")


def drop_table(app):
    app.run(f"DROP TABLE {app.pick(_is_root)} CASCADE")


def drop_and_create_table(app):
    table = app.pick(_is_root)
    app.run(f"DROP TABLE {table} CASCADE")
    create(app, str(table), has_secret=any(column.name == SECRET for column in table.columns))


def rename_table(app):
    app.run(f"ALTER TABLE {app.pick()} RENAME TO {app.free_table_name()}")


def rename_table_and_back(app):
    table, name = app.pick(_is_root), app.fresh("away")
    app.run(f"ALTER TABLE {table} RENAME TO {name}")
    change(app, app.table(f"{table.schema}.{name}"))
    app.run(f"ALTER TABLE {table.schema}.{name} RENAME TO {table.name}")


def swap_tables(app):
    one = app.pick(_is_root)
    other = app.pick(lambda table: _is_root(table) and table.schema == one.schema and table.oid != one.oid)
    spare = app.fresh("spare")
    renames = ((one.name, spare), (other.name, one.name), (spare, other.name))
    app.run(*(f"ALTER TABLE {one.schema}.{old} RENAME TO {new}" for old, new in renames))


def replace_with_rebuilt_table(app):
    """What tools for online migrations do."""
    table = app.pick(_is_alone)
    new, old = app.fresh("new"), app.fresh("old")
    app.run(f"CREATE TABLE {table.schema}.{new} (LIKE {table} INCLUDING ALL)")
    fill(app, app.table(f"{table.schema}.{new}"))
    with app.transaction():
        app.run(f"ALTER TABLE {table} RENAME TO {old}", f"ALTER TABLE {table.schema}.{new} RENAME TO {table.name}")
    if app.maybe():
        app.run(f"DROP TABLE {table.schema}.{old} CASCADE")


def move_to_other_schema(app):
    table = app.pick()
    app.run(f"ALTER TABLE {table} SET SCHEMA {UNMIRRORED if table.schema == app.schema else app.schema}")


def drop_primary_key(app):
    table = app.pick(lambda table: table.primary_key and not table.bound)
    app.run(f"ALTER TABLE {table} DROP CONSTRAINT {quote(table.primary_key)}")
    if app.maybe():
        change(app, app.table(table))


def add_primary_key(app):
    table = app.pick(lambda table: not table.primary_key and not table.bound)
    app.run(f"ALTER TABLE {table} ADD PRIMARY KEY ({_key(app, table)}){' DEFERRABLE' * app.maybe(0.1)}")


def change_primary_key(app):
    table = app.pick(lambda table: table.primary_key and not table.bound)
    app.run(f"ALTER TABLE {table} DROP CONSTRAINT {quote(table.primary_key)}, ADD PRIMARY KEY ({_key(app, table)})")


def drop_primary_key_and_add_it_back(app):
    table = app.pick(lambda table: table.primary_key and not table.bound)
    key = ", ".join(str(column) for column in table.columns if column.is_key)
    app.run(f"ALTER TABLE {table} DROP CONSTRAINT {quote(table.primary_key)}")
    change(app, app.table(table))
    app.run(f"ALTER TABLE {table} ADD PRIMARY KEY ({key})")


def set_replica_identity(app):
    table = app.pick()
    app.run(f"ALTER TABLE {table} REPLICA IDENTITY {app.choose(['DEFAULT', 'FULL', 'FULL', 'NOTHING'])}")
    if app.maybe():
        change(app, table)
    if app.maybe(0.3):
        app.run(f"ALTER TABLE {table} REPLICA IDENTITY DEFAULT")


def set_replica_identity_to_index(app):
    table, index = app.pick(), app.fresh("index")
    columns = _key_columns(app, table)
    app.run(f"ALTER TABLE {table} {', '.join(f'ALTER {column} SET NOT NULL' for column in columns)}")
    app.run(f"CREATE UNIQUE INDEX {index} ON {table} ({', '.join(columns)})")
    app.run(f"ALTER TABLE {table} REPLICA IDENTITY USING INDEX {index}")
    if app.maybe():
        change(app, app.table(table))
    if app.maybe(0.3):
        app.run(f"DROP INDEX {table.schema}.{index}")


def vacuum_full(app):
    app.run(f"VACUUM FULL {app.pick()}")


def cluster(app):
    table = app.pick(lambda table: table.primary_key)
    app.run(f"CLUSTER {table} USING {quote(table.primary_key)}")


def maintain(app):
    """None of these rewrites the table."""
    commands = ["REINDEX TABLE {}", "VACUUM (FREEZE, ANALYZE) {}", "ALTER TABLE {} SET (fillfactor = 70)"]
    app.run(app.choose(commands).format(app.pick(lambda table: not table.partitioned_by)))


def create_partition(app):
    table = app.pick(lambda table: table.partitioned_by and not table.bound)
    _create_partition(app, table)
    if app.maybe():
        fill(app, app.table(table), count=8)


def attach_empty_partition(app):
    _attach(app, is_filled=False)


def attach_filled_partition(app):
    _attach(app, is_filled=True)


def detach_partition(app):
    table = app.pick(lambda table: table.bound)
    concurrently = " CONCURRENTLY" * (not app.in_transaction and app.maybe(0.2))
    app.run(f"ALTER TABLE {table.parent} DETACH PARTITION {table}{concurrently}")


def detach_partition_and_attach_it_back(app):
    table = app.pick(lambda table: table.bound and not table.partitioned_by)
    app.run(f"ALTER TABLE {table.parent} DETACH PARTITION {table}")
    if app.maybe(0.8):
        fill(app, table)
    app.run(f"ALTER TABLE {table.parent} ATTACH PARTITION {table} {table.bound}")


def drop_partition(app):
    app.run(f"DROP TABLE {app.pick(lambda table: table.bound)}")


def create_and_drop_partition(app):
    name = _create_partition(app, app.pick(lambda table: table.partitioned_by and not table.bound))
    fill(app, app.table(name))
    app.run(f"DROP TABLE {name}")


def truncate_partition(app):
    app.run(f"TRUNCATE {app.pick(lambda table: table.bound)}")


def make_unlogged(app):
    table = app.pick(lambda table: table.parent and not table.partitioned_by and table.is_logged)
    app.run(f"ALTER TABLE {table} SET UNLOGGED")
    change(app, table)
    if app.maybe(0.6):
        app.run(f"ALTER TABLE {table} SET LOGGED")


def make_logged(app):
    app.run(f"ALTER TABLE {app.pick(lambda table: not table.is_logged)} SET LOGGED")


def create_child(app):
    _create_child(app, app.pick(_can_have_children))


def inherit(app):
    parent, name = app.pick(_can_have_children), _new_name(app, "child")
    app.run(f"CREATE TABLE {name} (LIKE {parent} INCLUDING GENERATED{' INCLUDING INDEXES' * app.maybe()})")
    fill(app, app.table(name))
    app.run(f"ALTER TABLE {name} INHERIT {parent}")
    if app.maybe(0.3):
        change(app, app.table(name))
        app.run(f"ALTER TABLE {name} NO INHERIT {parent}")


def disinherit(app):
    table = app.pick(lambda table: table.parent and not table.bound)
    app.run(f"DROP TABLE {table} CASCADE" if app.maybe(0.3) else f"ALTER TABLE {table} NO INHERIT {table.parent}")


def _is_root(table):
    return not table.parent


def _is_alone(table):
    return not (table.parent or table.children or table.partitioned_by)


def _can_have_children(table):
    return not (table.bound or table.partitioned_by)


def _select(table):
    return f"SELECT {', '.join(str(column) for column in table.columns if column.name != SECRET)} FROM {table}"


def _new_name(app, prefix):
    return f"{app.schema if app.maybe(0.6) else UNMIRRORED}.{app.fresh(prefix)}"


def _key_columns(app, table):
    """Draw columns that are likely to be unique, and to have no nulls."""
    columns = [column for column in table.columns if column.name != SECRET]
    required = [column for column in columns if column.is_required and column.name != table.root.partitioned_by]
    names = [app.choose(required or columns).name, table.root.partitioned_by]
    if app.maybe(0.4):
        names.insert(app.choose([0, 1]), app.choose(columns).name)
    return [quote(name) for name in dict.fromkeys(names) if name]


def _key(app, table):
    return ", ".join(_key_columns(app, table))


def _free_values(app, table):
    """Each partition has two values, so that it can have two partitions of its own."""
    first = app.choose(number for number in range(8) if number not in table.partition_values)
    return [first, first + 10]


def _create_partition(app, table):
    name, (one, other) = _new_name(app, "part"), _free_values(app, table)
    start = f"CREATE TABLE {name} PARTITION OF {table}"
    if app.maybe(0.15) and all(child.bound != "DEFAULT" for child in table.children):
        app.run(f"{start} DEFAULT")
    elif app.maybe(0.2):
        app.run(f"{start} FOR VALUES IN ({one}, {other}) PARTITION BY LIST ({quote(table.partitioned_by)})")
        app.run(*(f"CREATE TABLE {name}_{n} PARTITION OF {name} FOR VALUES IN ({n})" for n in (one, other)))
    else:
        app.run(f"{start} FOR VALUES IN ({one}, {other})")
    return name


def _create_child(app, parent):
    name = _new_name(app, "child")
    app.run(f"CREATE TABLE {name} ({'own integer' * app.maybe()}) INHERITS ({parent})")
    fill(app, app.table(name))


def _attach(app, *, is_filled):
    table = app.pick(lambda table: table.partitioned_by and not table.bound)
    name, values = _new_name(app, "part"), _free_values(app, table)
    columns = [
        f"{column} {column.type}{' NOT NULL' * column.is_required}"
        + f" GENERATED ALWAYS AS ({column.expression}) STORED" * bool(column.expression)
        for column in table.columns
    ]
    if app.maybe():
        app.chance.shuffle(columns)
    app.run(f"CREATE TABLE {name} ({', '.join(columns)})")
    if is_filled:
        fill(app, app.table(name), partition=(table.partitioned_by, values))
    app.pause(app.choose([0, 0, 1]))
    app.run(f"ALTER TABLE {table} ATTACH PARTITION {name} FOR VALUES IN ({values[0]}, {values[1]})")
    if app.maybe():
        change(app, app.table(name))


STEPS = {
    create_table: 2,
    create_table_as: 1,
    drop_table: 1,
    drop_and_create_table: 2,
    rename_table: 2,
    rename_table_and_back: 1,
    swap_tables: 2,
    replace_with_rebuilt_table: 1,
    move_to_other_schema: 2,
    drop_primary_key: 2,
    add_primary_key: 3,
    change_primary_key: 2,
    drop_primary_key_and_add_it_back: 1,
    set_replica_identity: 4,
    set_replica_identity_to_index: 2,
    vacuum_full: 1,
    cluster: 1,
    maintain: 2,
    create_partition: 4,
    attach_empty_partition: 4,
    attach_filled_partition: 4,
    detach_partition: 2,
    detach_partition_and_attach_it_back: 2,
    drop_partition: 2,
    create_and_drop_partition: 2,
    truncate_partition: 2,
    make_unlogged: 2,
    make_logged: 20,
    create_child: 2,
    inherit: 2,
    disinherit: 6,
}
"""A step that seldom finds a table to suit it has a greater weight."""
