"""Steps in which an administrator changes what the mirror keeps in PostgreSQL."""

import time

from psycopg import errors

from tests.sources.postgres.histories.application import Refused
from tests.sources.postgres.histories.writes import change

_SLOTS = "FROM pg_replication_slots WHERE database = current_database() AND NOT temporary"
_PUBLISHERS = "SELECT pubname FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid WHERE prrelid = %s"


def drop_slot(app):
    _seize_slot(app, "pg_drop_replication_slot(slot_name)")


def advance_slot(app):
    _seize_slot(app, "pg_replication_slot_advance(slot_name, pg_current_wal_lsn())")


def unpublish_for_a_while(app):
    """What is published depends on timing, so it has no bearing on what is drawn."""
    table = app.pick(lambda table: not table.bound)
    names = [name for (name,) in app.connection.execute(_PUBLISHERS, [table.oid])]
    _alter_publications(app, names, f"DROP TABLE ONLY {table}")
    try:
        change(app, table)
    finally:
        _alter_publications(app, names, f"ADD TABLE ONLY {table}")


def _alter_publications(app, names, action):
    for name in names:
        try:
            app.run(f"ALTER PUBLICATION {name} {action}")
        except Refused:
            app.note("the mirror has changed the publication meanwhile")


def _seize_slot(app, call):
    """End the slot's reader, write what it then cannot have read, and act on the slot before the reader is back."""
    if app.in_transaction:
        raise Refused
    end_reader = f"SELECT pg_terminate_backend(active_pid) {_SLOTS}"
    app.is_watched = False
    app.run(end_reader)
    change(app, app.pick())
    for _ in range(200):
        try:
            app.connection.execute(f"SELECT {call} {_SLOTS}")
        except (errors.ObjectInUse, errors.UndefinedObject, errors.ObjectNotInPrerequisiteState):
            app.connection.execute(end_reader)
            time.sleep(0.01)
        else:
            app.script.append(f"SELECT {call} {_SLOTS};")
            return
    raise Refused


STEPS = {drop_slot: 1, advance_slot: 2, unpublish_for_a_while: 2}
