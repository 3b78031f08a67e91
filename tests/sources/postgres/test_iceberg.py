"""A mirror whose table is an Iceberg table too, through migrations that Iceberg can and cannot follow."""

import pytest

from tests.support.iceberg import iceberg_table
from tests.support.iceberg_readers import plain_rows

pytestmark = pytest.mark.mirror

PATH = "/v1/tables/public.t"


def set_iceberg(mirror, value):
    mirror.http.request("PATCH", PATH, json={"changes": [{"set": {"option": "rtd.iceberg", "value": value}}]}).ok()


def assert_shown(mirror):
    rows = mirror.check("public.t")
    mirror.http.post(f"{PATH}/commit").ok()
    described = mirror.http.get(PATH).ok()
    assert described["problem"] is None
    shown = iceberg_table(described["iceberg"]["location"].removesuffix("/iceberg"))
    assert plain_rows(shown.scan().to_arrow()) == plain_rows(rows)


def test_iceberg_follows_each_migration_in_place_or_through_a_new_copy(mirror):
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY, n int, d numeric(5, 1)); INSERT INTO t VALUES (1, 1, 1.5)")
    mirror.start("t")
    mirror.check("public.t")
    set_iceberg(mirror, "v3")
    for migration, copies in (
        ("ALTER TABLE t ALTER d TYPE numeric(9, 1), ADD at timestamp(0)", 1),
        ("ALTER TABLE t ALTER n TYPE float8", 2),
        ("ALTER TABLE t ALTER d TYPE numeric(12, 3)", 3),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, d)", 4),
    ):
        mirror.sql(f"{migration}; INSERT INTO t SELECT max(id) + 1, 2, 2.5, '2024-02-29' FROM t")
        mirror.sql("UPDATE t SET n = n + 1 WHERE id = 1")
        assert_shown(mirror)
        assert mirror.copies("public.t") == copies, migration


def test_a_chosen_type_that_iceberg_refuses_is_reported_until_the_option_is_off(mirror):
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY, at timestamp); INSERT INTO t VALUES (1, '2024-02-29')")
    mirror.start("t")
    mirror.check("public.t")
    set_iceberg(mirror, "v2")
    mirror.put("t", types={"public.t.at": "TIMESTAMP(3)"}).ok()
    mirror.trouble("public.t", "rtd.iceberg does not allow column 'at'")
    set_iceberg(mirror, "off")
    assert mirror.check("public.t").schema.field("at").type.unit == "ms"
