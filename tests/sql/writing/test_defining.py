import pytest

from rtd.errors import NotFoundError

TYPES = {
    "bigint": "BIGINT",
    "integer not null": "INT NOT NULL",
    "double precision": "DOUBLE",
    "real": "FLOAT",
    "float(53)": "DOUBLE",
    "float(10)": "FLOAT",
    "varchar": "STRING",
    "text(5)": "VARCHAR(5)",
    "character varying(7)": "VARCHAR(7)",
    "char(2)": "CHAR(2)",
    "blob": "BYTES",
    "bytea null": "BYTES",
    "decimal": "DECIMAL(18, 3)",
    "numeric(10,2) default null": "DECIMAL(10, 2)",
    "time": "TIME(3)",
    "time(0) without time zone": "TIME(0)",
    "timestamp_ms": "TIMESTAMP(3)",
    "timestamp without time zone": "TIMESTAMP(6)",
    "timestamptz(3)": "TIMESTAMP(3) WITH LOCAL TIME ZONE",
    "timestamp(0) with local time zone": "TIMESTAMP(0) WITH LOCAL TIME ZONE",
    "int[][]": "ARRAY<ARRAY<INT>>",
    "text array": "ARRAY<STRING>",
    "array<array<int not null>>": "ARRAY<ARRAY<INT NOT NULL>>",
    "map(varchar, int[])": "MAP<STRING, ARRAY<INT>>",
    "map<string, row<a int, `b c` date>>": "MAP<STRING, ROW<`a` INT, `b c` DATE>>",
    'struct(a int, "b c" decimal(4, 1))[]': "ARRAY<ROW<`a` INT, `b c` DECIMAL(4, 1)>>",
    "multiset<int>": "MULTISET<INT>",
}


async def columns(engine, name="t"):
    return [f"{field.name} {field.type}" for field in (await engine.table(name)).schema.fields]


async def test_types_have_the_names_of_duckdb_postgresql_and_paimon(run, engine):
    await run(f"CREATE TABLE t ({', '.join(f'c{at} {name}' for at, name in enumerate(TYPES))})")
    assert await columns(engine) == [f"c{at} {name}" for at, name in enumerate(TYPES.values())]


async def test_a_table_gets_its_key_partitions_options_and_comments(run, engine):
    await run("""
        -- A comment may come first.
        CREATE TABLE default.Orders (id BIGINT COMMENT 'it''s the key', "Day" DATE, CONSTRAINT pk PRIMARY KEY (ID, day))
        PARTITIONED BY (day) WITH ('bucket' = '8', deletion-vectors.enabled = FALSE);""")
    schema = (await engine.table("Orders")).schema
    assert (schema.primary_keys, schema.partition_keys) == (("id", "Day"), ("Day",))
    assert (schema.options.buckets, schema.options.deletion_vectors) == (8, False)
    assert schema.fields[0].description == "it's the key"


async def test_a_new_table_goes_into_the_first_database_of_the_search_path(run, engine):
    await run("CREATE TABLE t (a INT)", search_path=("shop", "default"))
    assert await engine.list_tables() == ["shop.t"]


async def test_a_table_that_exists_is_not_created_again(run, engine):
    await run("CREATE TABLE t (a INT)")
    for text in ("t (a INT)", "T (b INT)", "t AS SELECT 1 AS b"):
        await run.fails(f"CREATE TABLE {text}", "42P07")
        assert "exists already" in (await run(f"CREATE TABLE IF NOT EXISTS {text}")).notice
    assert await columns(engine) == ["a INT"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("CREATE TABLE u (a INT DEFAULT 1)", "DEFAULT"),
        ("CREATE TABLE u (a INT CHECK (a > 0))", "CHECK"),
        ("CREATE TABLE u (a INT, CONSTRAINT c CHECK (a > 0))", "CHECK"),
        ("CREATE TABLE u (a INT UNIQUE)", "UNIQUE"),
        ("CREATE TABLE u (a INT REFERENCES t)", "FOREIGN KEY"),
        ("CREATE TABLE u (a INT, FOREIGN KEY (a) REFERENCES t (a))", "FOREIGN KEY"),
        ("CREATE TABLE u (a SERIAL)", "SERIAL"),
        ("CREATE TABLE u (a INT GENERATED ALWAYS AS IDENTITY)", "GENERATED"),
        ("CREATE TABLE u (a INTERVAL)", "INTERVAL"),
        ("CREATE TABLE u (a INT[3])", "fixed length"),
        ("CREATE TABLE u (LIKE t)", "LIKE"),
        ("CREATE TABLE u (a INT) PARTITION BY RANGE (a)", "range"),
        ("CREATE TABLE u (a INT) INHERITS (t)", "INHERITS"),
        ("CREATE TEMP TABLE u (a INT)", "CREATE TEMP TABLE"),
        ("CREATE OR REPLACE TABLE t (a INT)", "OR REPLACE"),
        ("CREATE MATERIALIZED VIEW v AS SELECT 1", "MATERIALIZED VIEW"),
        ("CREATE UNIQUE INDEX i ON t (a)", "UNIQUE INDEX"),
        ("ALTER TABLE t RENAME TO u", "renaming a table"),
        ("ALTER TABLE t ADD PRIMARY KEY (a)", "PRIMARY KEY"),
        ("ALTER TABLE t ALTER a SET NOT NULL", "SET NOT NULL"),
        ("ALTER TABLE t ALTER a TYPE BIGINT USING a + 1", "USING"),
        ("DROP TABLE t, u", "several tables"),
        ("TRUNCATE t, u", "several tables"),
        ("DROP SCHEMA shop", "DROP SCHEMA"),
        ("COMMENT ON TABLE t IS 'x'", "COMMENT ON"),
        ("COPY t FROM STDIN", "PostgreSQL's protocol"),
    ],
)
async def test_what_rtd_would_not_keep_is_refused_by_name(run, text, named):
    await run.fails(text, "0A000", named)


async def test_wrong_definitions_have_postgresqls_states(run, engine):
    await run.fails("CREATE TABLE t (a INT, A INT)", "42701")
    await run.fails("CREATE TABLE t (a INT, PRIMARY KEY (b))", "42703")
    await run.fails("CREATE TABLE t (a INT PRIMARY KEY, b INT PRIMARY KEY)", "42P16")
    await run.fails("CREATE TABLE t (a INT PRIMARY KEY) WITH (bucket = 0)", "42P16")
    await run.fails("CREATE TABLE t (a, b)", "42601")
    await run.fails("CREATE TABLE t (a INT) nonsense", "42601")
    await run.fails("CREATE TABLE t (a INT); DROP TABLE t", "42601", "one statement")
    assert await engine.list_tables() == []


async def test_create_table_as_fills_a_table_with_a_key_and_options(run, engine):
    query = "WITH data AS (FROM range($1)) SELECT range, 'n' || range AS name FROM data"
    created = await run(f"CREATE TABLE t (id, PRIMARY KEY (id)) WITH (bucket = 2) AS {query}", [3])
    assert (created.command, created.count) == ("CREATE TABLE AS", 3)
    assert await run.rows("t") == [(0, "n0"), (1, "n1"), (2, "n2")]
    assert await columns(engine) == ["id BIGINT NOT NULL", "name STRING"]
    await run("CREATE TABLE empty AS FROM t WITH NO DATA")
    assert (await run.rows("empty"), await columns(engine, "empty")) == ([], ["id BIGINT", "name STRING"])


async def test_create_table_as_that_fails_leaves_no_table(run, engine):
    await run.fails("CREATE TABLE t PRIMARY KEY (a) AS SELECT nullif(range, 40000) AS a FROM range(50000)", "23502")
    assert await engine.list_tables() == []


async def test_alter_makes_all_of_its_changes_or_none(run, engine):
    await run.all("CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT)", "INSERT INTO t VALUES (1, 2, 3)")
    await run("""
        ALTER TABLE t ADD COLUMN m MAP<INT, INT>, ADD IF NOT EXISTS A TEXT, DROP b, DROP COLUMN IF EXISTS nothing,
        RENAME a TO c, ALTER COLUMN c SET DATA TYPE BIGINT, SET ('snapshot.time-retained' = '2 h', num-levels = 30)""")
    assert await run.rows("t") == [(1, 2, None)]
    await run("ALTER TABLE t RESET ('snapshot.time-retained')")
    options = (await engine.table("t")).schema.raw_options
    assert (options.get("snapshot.time-retained"), options["num-levels"]) == (None, "30")
    await run.fails("ALTER TABLE t ADD d INT, DROP nothing", "42703")
    await run.fails("ALTER TABLE t ADD d INT, RENAME d TO C", "42701")
    await run.fails("ALTER TABLE t ADD d INT, ALTER c TYPE INT", "42P16", "cannot hold every value")
    assert await columns(engine) == ["id INT NOT NULL", "c BIGINT", "m MAP<INT, INT>"]


@pytest.mark.parametrize("definition", ["(a INT)", "(a INT PRIMARY KEY) WITH ('merge-engine' = 'first-row')"])
async def test_truncate_empties_a_table_and_drop_removes_it(run, engine, definition):
    await run.all(f"CREATE TABLE t {definition}", "INSERT INTO t VALUES (1), (2)", "TRUNCATE TABLE t")
    assert await run.rows("t") == []
    await run("DROP TABLE t CASCADE")
    assert await engine.list_tables() == []
    with pytest.raises(NotFoundError):
        await run("DROP TABLE t")
    for text in ("DROP TABLE IF EXISTS t", "ALTER TABLE IF EXISTS t ADD b INT"):
        assert (await run(text)).notice == "there is no table default.t"


async def test_schemas_and_indexes_say_that_nothing_was_made(run):
    assert "first table" in (await run("CREATE SCHEMA shop")).notice
    await run("CREATE TABLE shop.t (a INT)")
    await run.fails("CREATE SCHEMA shop", "42P06")
    await run("CREATE SCHEMA IF NOT EXISTS shop")
    assert "no indexes" in (await run("CREATE INDEX ix ON shop.t (a DESC)")).notice
    await run.fails("CREATE INDEX ON shop.t (b)", "42703")
