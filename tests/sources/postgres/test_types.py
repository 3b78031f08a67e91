import math
import re
import shlex
import shutil
import subprocess
import tempfile
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from rtd.format.types import parse_type
from tests.sources.postgres.commands import command_for
from tests.sources.postgres.conftest import open_mirror
from tests.support.daemon import eventually
from tests.support.postgres import Postgres, mirrored
from tests.support.prerequisites import require

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
AWKWARD = ["", "NULL", None, 'a"b', "c\\d", "{e,f}", " g ", "é\n\r\n😀", "\\", "\\."]
# A column's type in PostgreSQL, its type here, and values as SQL writes them and as Arrow gives them.
COLUMNS = [
    ("boolean", "BOOLEAN", {"true": True, "false": False}),
    ("smallint", "SMALLINT", {"-32768": -32768}),
    ("bigint", "BIGINT", {"9223372036854775807": 2**63 - 1}),
    ("real", "FLOAT", {"1.5": 1.5, "-Infinity": -math.inf}),
    ("float8", "DOUBLE", {"0.30000000000000004": 0.1 + 0.2, "5e-324": 5e-324, "Infinity": math.inf, "NaN": math.nan}),
    ("numeric(38, 10)", "DECIMAL(38, 10)", {f"-{'9' * 28}.{'9' * 10}": Decimal(f"-{'9' * 28}.{'9' * 10}")}),
    ("numeric", "STRING", {"1e40": "1" + "0" * 40, "1.50": "1.50", "NaN": "NaN"}),
    ("numeric(40, 2)", "STRING", {"1": "1.00"}),
    ("price", "DECIMAL(6, 2)", {"1.5": Decimal("1.50")}),
    ("text", "STRING", {text: text for text in ["\ufeffmark", *AWKWARD] if text is not None}),
    ("char(3)", "STRING", {"a": "a  "}),
    ("bytea", "BYTES", {"\\x00ff5c": b"\0\xff\\", "": b""}),
    ("date", "DATE", {"0001-01-01": date.min, "9999-12-31": date.max}),
    ("timestamp", "TIMESTAMP(6)", {"1969-12-31 23:59:59.999999": datetime(1969, 12, 31, 23, 59, 59, 999999)}),
    ("timestamptz", "TIMESTAMP(6) WITH LOCAL TIME ZONE", {"1900-01-01 05:30+05:30": datetime(1900, 1, 1, tzinfo=UTC)}),
    ("time", "STRING", {"23:59:59.999999": "23:59:59.999999"}),
    ("timetz", "STRING", {"10:00+05:30": "10:00:00+05:30"}),
    ("interval", "STRING", {"1 month 2 days 3 s": "P1M2DT3S"}),
    ("uuid", "STRING", {UUID.upper(): UUID}),
    ("json", "STRING", {'{"a": 1,  "a": 1e400}': '{"a": 1,  "a": 1e400}'}),
    ("jsonb", "STRING", {"null": "null"}),
    ("mood", "STRING", {"sad": "sad"}),
    ("int[]", "ARRAY<INT>", {"{1,NULL,-3}": [1, None, -3], "{}": []}),
    ("int[][]", "STRING", {"{{1},{2}}": "{{1},{2}}"}),
    (
        "text[]",
        "ARRAY<STRING>",
        {r'{"","NULL",NULL,"a\"b","c\\d","{e,f}"," g ","é' '\n\r\n😀","\\\\","\\\\."}': AWKWARD},
    ),
    ("bytea[]", "ARRAY<BYTES>", {r'{"\\x00ff",NULL,""}': [b"\0\xff", None, b""]}),
    ("price[]", "ARRAY<DECIMAL(6, 2)>", {"{1.5}": [Decimal("1.50")]}),
    ("timestamp[]", "ARRAY<TIMESTAMP(6)>", {'{"2024-02-29 01:02:03"}': [datetime(2024, 2, 29, 1, 2, 3)]}),
    ("box[]", "STRING", {"{(1,1),(0,0);(2,2),(1,1)}": "{(1,1),(0,0);(2,2),(1,1)}"}),
]
ROWS = 1 + max(len(values) for *_, values in COLUMNS)


def test_values_are_the_same_by_copy_and_by_stream(mirror):
    columns = ", ".join(f"c{at} {kind}" for at, (kind, *_) in enumerate(COLUMNS))
    mirror.sql("CREATE DOMAIN price numeric(6, 2); CREATE TYPE mood AS ENUM ('sad')")
    mirror.sql(f"CREATE TABLE t (id serial PRIMARY KEY, {columns})")

    def padded(values):
        return [*values, *[None] * (ROWS - len(values))]

    def insert():
        for row in zip(*(padded(values) for *_, values in COLUMNS), strict=True):
            mirror.sql(f"INSERT INTO t VALUES (DEFAULT{', %s' * len(row)})", row)

    insert()
    mirror.start("t")
    insert()
    mirror.catch_up()
    rows, described = mirrored(mirror.http, "public.t").sort_by("id"), mirror.http.get("/v1/tables/public.t").ok()
    for at, (kind, mapped, values) in enumerate(COLUMNS):
        assert str(parse_type(described["columns"][at + 1]["type"])) == mapped, kind
        found = [
            value.astimezone(UTC) if kind == "timestamptz" and value else value for value in rows[at + 1].to_pylist()
        ]
        assert repr(found) == repr(2 * padded(values.values())), kind


def types_of(mirror, table):
    columns = mirror.http.get(f"/v1/tables/{table}").ok()["columns"]
    return {column["name"]: str(parse_type(column["type"])) for column in columns}


def values_of(mirror, table, column):
    return mirrored(mirror.http, table).sort_by("id")[column].to_pylist()


def test_a_value_with_no_equal_is_refused_by_name_and_can_be_kept_as_text(mirror, monkeypatch, capsys):
    rtd = command_for(mirror.http, monkeypatch, capsys)
    odd = {"numeric(5, 1)": "NaN", "timestamp": "infinity", "date": "0044-03-15 BC", "int[]": "[0:0]={1}"}
    tables = {f"public.t{at}": pair for at, pair in enumerate(odd.items())}
    for table, (kind, _) in tables.items():
        mirror.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, odd {kind})")
    mirror.sql("CREATE TABLE other (id int PRIMARY KEY)")
    mirror.start("other", *tables)
    for table, (_, value) in tables.items():
        mirror.sql(f"INSERT INTO {table} VALUES (1, NULL)")
        mirror.sql(f"INSERT INTO {table} VALUES (2, %s)", [value])
    causes = {table: mirror.trouble(table, "keep the column as text") for table in tables}
    mirror.sql("INSERT INTO other VALUES (1)")
    assert mirror.check("public.other").num_rows == 1
    assert mirror.http.get("/readyz").ok()["problems"].keys() == tables.keys()

    for table, (_, value) in tables.items():
        assert f"column 'odd': '{value}'" in causes[table]
        assert values_of(mirror, table, "id") == [1]
        rtd(*shlex.split(re.search("`rtd (.*?)`", causes[table])[1]), "--no-wait")
    mirror.settle()
    for table, (_, value) in tables.items():
        assert values_of(mirror, table, "odd") == [None, value]
    assert mirror.copies("public.other") == 1


def test_a_numeric_with_no_precision_is_warned_of_until_its_type_is_chosen(mirror, monkeypatch, capsys):
    rtd = command_for(mirror.http, monkeypatch, capsys)
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY, total numeric); INSERT INTO t VALUES (1, 91.5), (2, 780.5)")
    (warning,) = mirror.start("t")["warnings"]
    assert warning.startswith("public.t.total is a numeric that no DECIMAL is sure to hold")
    assert values_of(mirror, "public.t", "total") == ["91.5", "780.5"]

    rtd("mirror", "--name", "m", *shlex.split(warning.partition("as with ")[2])).ok()
    assert mirror.settle()["warnings"] == []
    assert max(values_of(mirror, "public.t", "total")) == Decimal("780.5")

    rtd("mirror", "--name", "m", "--type", "public.t.total=none").ok()
    assert mirror.settle()["warnings"] == [warning]
    assert values_of(mirror, "public.t", "total") == ["91.5", "780.5"]


def test_a_chosen_type_lasts_through_a_rename_and_a_new_copy(mirror):
    for table in ("chosen", "made"):
        mirror.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, total numeric); INSERT INTO {table} VALUES (1, 1.5)")
    columns = [{"name": "id", "type": "INT"}, {"name": "total", "type": "DECIMAL(10,2)"}]
    mirror.http.put("/v1/tables/public.made", json={"columns": columns, "primary_key": ["id"]}).ok()
    assert "cannot be read as DATE" in mirror.put("chosen", types={"chosen.total": "DATE"}).error(400)
    assert "no column public.chosen.totl" in mirror.put("chosen", types={"chosen.totl": "STRING"}).error(400)
    assert mirror.start("chosen", "made", types={"chosen.total": "DECIMAL(10,2)"})["warnings"] == []
    for table in ("public.chosen", "public.made"):
        mirror.sql(f"ALTER TABLE {table} RENAME total TO sum; ALTER TABLE {table} ADD flag boolean DEFAULT true")
        mirror.sql(f"INSERT INTO {table} VALUES (2, 2.25)")
        assert mirror.check(table)["sum"].to_pylist() == [Decimal("1.5"), Decimal("2.25")]
        assert types_of(mirror, table)["sum"] == "DECIMAL(10, 2)"

    mirror.sql("INSERT INTO made VALUES (3, 0.001)")
    mirror.trouble("public.made", "'0.001'")  # It is not rounded.


def test_a_column_that_names_other_objects_is_followed_and_reported(mirror):
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY, target regclass); INSERT INTO t VALUES (1, 't')")
    mirror.start("t")
    mirror.trouble("public.t", "--exclude public.t.target")
    assert values_of(mirror, "public.t", "target") == ["public.t"]


@pytest.fixture
def japanese(monkeypatch):
    """A server that has the locale ja_JP. It may run as another user, who cannot read pytest's folders."""
    require(shutil.which("localedef") and Path("/usr/share/i18n/locales/ja_JP").exists(), "needs Debian's locales")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        subprocess.run(["localedef", "-i", "ja_JP", "-f", "UTF-8", f"{folder}/ja_JP.UTF-8"], check=True)
        with monkeypatch.context() as patch:
            patch.setenv("LOCPATH", folder)
            server = Postgres(fsync="off")
        with server:
            yield server


def test_money_is_in_the_currency_of_the_database_even_after_that_changes(japanese, tmp_path):
    with japanese.connect() as connection:
        connection.execute("ALTER DATABASE postgres SET lc_monetary = 'ja_JP.UTF-8'")
    with open_mirror(japanese, "postgres", tmp_path) as mirror:
        mirror.sql("CREATE TABLE t (id int PRIMARY KEY, price money); INSERT INTO t VALUES (1, 1000)")
        mirror.start("t")
        mirror.sql("INSERT INTO t VALUES (2, 2000)")
        assert mirror.check("public.t")["price"].to_pylist() == ["\uffe51,000", "\uffe52,000"]

        mirror.sql("ALTER DATABASE postgres RESET lc_monetary")
        eventually(lambda: values_of(mirror, "public.t", "price") == ["$10.00", "$20.00"])


def test_text_that_only_a_key_needed_gives_way_to_the_next_type(mirror):
    mirror.sql("CREATE TABLE t (id float8 PRIMARY KEY); INSERT INTO t VALUES (1)")
    mirror.start("t")
    mirror.sql("ALTER TABLE t ALTER id TYPE int")
    assert mirror.check("public.t").to_pydict() == {"id": [1]}
