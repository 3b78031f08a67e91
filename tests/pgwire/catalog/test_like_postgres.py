"""The catalog answers as PostgreSQL's does, for the same tables."""

import psycopg
import pytest

from tests.support.twins import postgres_twin, rtd_twin

pytestmark = pytest.mark.sql

OURS = "('default', 'shop', 'Büro')"
RELATIONS = f"pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace AND n.nspname IN {OURS}"
PATH = "string_to_array(current_setting('search_path'), ',')"
ON_PATH = f"""
    SELECT CASE WHEN trim(path[step]) = '"$user"' THEN user ELSE trim(path[step]) END
    FROM {PATH} path, generate_series(array_lower({PATH}, 1), array_upper({PATH}, 1)) AS step"""
TYPES = "'bool', 'int2', 'int8', 'float4', 'numeric', 'text', 'name', 'bpchar', 'uuid', 'timestamptz', '_int8', '_text'"

# These use the features that Grafana's query builder does.
GRAFANA = [
    "SELECT current_setting('server_version_num')::int / 10000 >= 15 AS is_recent",
    "SELECT extname, extversion FROM pg_extension WHERE extname LIKE 'timescale%'",
    ON_PATH,
    f"""SELECT quote_ident(table_schema) || '.' || quote_ident(table_name), quote_ident(table_schema) IN ({ON_PATH})
        FROM information_schema.tables WHERE table_schema NOT IN ('pg_catalog', 'information_schema') ORDER BY 1""",
    """SELECT quote_ident(column_name) AS "column", data_type FROM information_schema.columns
       WHERE array_length(parse_ident('"Büro"."Odd-Name"'), 1) = 2
       AND table_schema = (parse_ident('"Büro"."Odd-Name"'))[1] AND table_name = (parse_ident('x."Odd-Name"'))[2]
       ORDER BY ordinal_position""",
]
# These use the features that Metabase's sync does.
METABASE = [
    "SHOW timezone",
    "SELECT typname FROM pg_type WHERE oid IN (SELECT DISTINCT enumtypid FROM pg_enum)",
    f"""SELECT c.relname, d.description, nullif(s.n_live_tup, 0) FROM {RELATIONS}
        LEFT JOIN pg_stat_user_tables s ON (s.schemaname, s.relname) = (n.nspname, c.relname)
        LEFT JOIN pg_description d ON d.classoid = 'pg_class'::regclass AND d.objoid = c.oid AND d.objsubid = 0
        WHERE n.nspname !~ '^pg_' AND c.relkind IN ('r', 'v') ORDER BY 1""",
    f"""SELECT tablename, has_schema_privilege(current_user, schemaname, 'usage'),
        has_table_privilege(current_user, format('%I.%I', schemaname, tablename), 'delete'),
        has_any_column_privilege(current_user, '"' || schemaname || '"."' || tablename || '"', 'select')
        FROM (SELECT schemaname, tablename FROM pg_tables UNION SELECT schemaname, viewname FROM pg_views
        UNION SELECT schemaname, matviewname FROM pg_matviews) everything WHERE schemaname IN {OURS} ORDER BY 1""",
    """SELECT table_name, column_name, format('%s', udt_name), k.ordinal_position IS NOT NULL AS is_key,
        col_description(format('%I.%I', table_schema::text, table_name::text)::regclass::oid, c.ordinal_position)
        FROM information_schema.columns c LEFT JOIN (
            SELECT u.* FROM information_schema.key_column_usage u
            JOIN information_schema.table_constraints t ON t.constraint_name = u.constraint_name
            WHERE t.constraint_type = 'PRIMARY KEY') k USING (table_schema, table_name, column_name)
        WHERE table_schema !~ '^information_schema|pg_' ORDER BY 1, c.ordinal_position""",
    """SELECT c.conname, a.attname FROM pg_constraint c
       JOIN pg_attribute a ON a.attrelid = c.conrelid AND a.attnum = ANY (c.conkey)
       WHERE c.contype IN ('f'::char, 'p') AND c.connamespace = 'shop'::regnamespace ORDER BY 2""",
]
TABLES = [
    f"SELECT * FROM information_schema.schemata WHERE schema_name IN {OURS} ORDER BY 2",
    f"SELECT * FROM information_schema.tables WHERE table_schema IN {OURS} ORDER BY 3",
    f"SELECT * FROM information_schema.columns WHERE table_schema IN {OURS} ORDER BY 3, 5",
    f"SELECT * FROM information_schema.key_column_usage WHERE table_schema IN {OURS} ORDER BY 3, 8",
    f"SELECT * FROM information_schema.constraint_column_usage WHERE table_schema IN {OURS} ORDER BY 3, 4",
    "SELECT * FROM information_schema.table_constraints WHERE table_schema = 'shop' AND constraint_type <> 'CHECK'",
    f"SELECT * FROM pg_tables WHERE schemaname IN {OURS} ORDER BY 2",
    f"SELECT * FROM pg_indexes WHERE schemaname IN {OURS} ORDER BY 2",
    f"""SELECT relname, relkind, relnatts, relhasindex, relreplident, relpersistence, pg_table_is_visible(c.oid),
        c.oid::regclass, relnamespace::regnamespace, relowner::regrole, pg_get_userbyid(relowner)
        FROM {RELATIONS} ORDER BY 1""",
    f"""SELECT relname, attname, attnum, attlen, attndims, attbyval, attalign, attstorage, attnotnull, attcollation,
        atttypid::regtype, format_type(atttypid, atttypmod), format_type(atttypid, NULL), format_type(atttypid, -1)
        FROM {RELATIONS} JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 ORDER BY 1, 3""",
    f"""SELECT oid, typname, typlen, typbyval, typtype, typcategory, typispreferred, typelem = 20, typarray, typinput,
        typreceive, typsend::text, typalign, typstorage, typcollation
        FROM pg_type WHERE typname IN ({TYPES}) ORDER BY 1""",
    """SELECT indkey, indkey[0], indkey[1], indkey[2], array_lower(indkey, 1), array_upper(indkey, 1), 1 = ANY (indkey),
       pg_get_indexdef(indexrelid), pg_get_indexdef(indexrelid, 2, true)
       FROM pg_index WHERE indrelid = 'shop.lines'::regclass""",
    """SELECT keys[place] FROM (SELECT indkey AS keys, generate_subscripts(indkey, 1) AS place FROM pg_index
       WHERE indrelid = 'shop.lines'::regclass) pairs ORDER BY place""",
    """SELECT (pair).x, (pair).n FROM (SELECT information_schema._pg_expandarray(indkey) AS pair FROM pg_index
       WHERE indexrelid = 'shop.lines_pkey'::regclass) pairs ORDER BY 2""",
    "SELECT pg_get_indexdef('orders_pkey'::regclass, 0, true), pg_get_indexdef('orders_pkey'::regclass, 0, false)",
    "SELECT conkey, pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid::regclass IN ('shop.lines', '7')",
    "SELECT proname FROM pg_proc p JOIN pg_type t ON p.oid = t.typreceive WHERE typname = 'date' AND typsend <> 0",
    "SELECT word, catcode FROM pg_get_keywords() WHERE word IN ('select', 'left', 'time') ORDER BY 1",
    "SELECT datname, pg_encoding_to_char(encoding) FROM pg_database WHERE datname = current_database()",
    "SELECT usename, datname FROM pg_stat_activity WHERE pid = pg_backend_pid()",
    "SELECT name, current_setting(name) FROM pg_settings WHERE name IN ('TimeZone', 'max_index_keys') ORDER BY 1",
]
EXPRESSIONS = [
    "current_schema, current_schema(), pg_catalog.current_schemas(true), current_schemas(false)",
    "current_user, session_user, current_database(), current_catalog, left(version(), 11)",
    "current_setting('TIMEZONE'), current_setting('no.such', true), pg_is_in_recovery(), pg_advisory_unlock(1)",
    "'ORDERS'::regclass, ' shop . \"lines\" '::regclass, 'rtd.shop.kinds'::regclass, '\"Büro\".\"Odd-Name\"'::regclass",
    "'pg_class'::regclass::oid, 1259::regclass, 0::regclass, 7::regclass, NULL::regclass, 'orders'::regclass::text",
    "to_regclass('lines'), to_regclass('shop.lines'), to_regtype('hstore'), to_regnamespace('shop'), to_regrole('x')",
    "'orders'::regclass = 'default.orders'::regclass, 'orders'::regclass IN ('events', 'shop.lines')",
    "'int'::regtype, 'VARCHAR(3) []'::regtype, 'pg_catalog.timestamptz'::regtype, '\"char\"'::regtype, 'char'::regtype",
    "'timestamp(3) with time zone'::regtype::oid, 'double precision'::regtype::int, 'array_in'::regproc",
    "x::regtype FROM (VALUES ('Int8'), ('numeric(4, 2)[]'), ('25'), (NULL)) v(x) ORDER BY x::regtype::oid",
    "x::regclass, to_regclass(x || 's') FROM (VALUES ('Orders'), ('shop.lines')) v(x) ORDER BY x",
    "found FROM (SELECT oid::regclass AS found FROM pg_class) c WHERE found = 'default.events'::regclass",
    "array_agg(oid::regclass::text ORDER BY relname) FROM pg_class WHERE relnamespace = 'shop'::regnamespace",
    "format_type(0, 0), format_type(7, 0), format_type(NULL, 0), format_type(1700, 4 + (5 << 16) + 2)",
    "quote_ident('plain_1'), quote_ident('Upper'), quote_ident('user'), quote_ident('a\"b'), quote_ident('é')",
    "quote_ident(''), quote_ident(NULL), quote_literal('it''s'), quote_literal('a\\b'), quote_nullable(NULL)",
    "parse_ident(' A . \"b.\"\"C\" .É'), parse_ident('f(x)', false), parse_ident(NULL)",
    "format('%s|%s|%I|%L|%L|%%|%1$s|%5s|%-5s|', 1, NULL, 'A b', 'it''s', NULL), format('%s %L', true, 2), format(NULL)",
    "array_lower(ARRAY[5, 6], 1), array_upper(ARRAY[5, 6], 1), array_upper('{}'::int[], 1)",
    "pg_size_pretty(x) FROM unnest('{0,10239,10240,10485247,10485248,-20000,99999999999999}'::int8[]) x ORDER BY x",
    "has_table_privilege('orders', 'insert, select'), has_table_privilege(7, 'select'), pg_has_role('rtd', 'usage')",
    "has_column_privilege('orders', 'id', 'update'), has_column_privilege('rtd', 'orders', 9::int2, 'select')",
    "has_schema_privilege('Büro', 'create'), has_database_privilege('rtd', 'connect'), pg_get_userbyid(7)",
    "obj_description('orders'::regclass, 'pg_class'), col_description('orders'::regclass, 3), col_description(7, 1)",
    "pg_table_is_visible(7), pg_type_is_visible(23), pg_get_serial_sequence('orders', 'id'), pg_relation_size(7)",
    "* FROM current_schema()",
    f"pg_table_is_visible(c.oid), count(*) FROM {RELATIONS} GROUP BY pg_table_is_visible(c.oid) ORDER BY 1",
    "pg_get_userbyid(max(relowner)), pg_relation_size(7, 'main') FROM pg_class WHERE relname = 'orders'",
]
FAULTS = [
    "'nope'::regclass",
    "x::regclass FROM (VALUES ('shop.nope')) v(x)",
    "'nope'::regtype",
    "'nope'::regnamespace",
    "current_setting('nope')",
    "current_setting(x) FROM (VALUES ('nope')) v(x)",
    "has_table_privilege('nope', 'select')",
    "has_table_privilege('orders', 'fly')",
    "has_table_privilege('nobody', 'orders', 'select')",
    "has_column_privilege('orders', 'nope', 'select')",
    "parse_ident('a..b')",
    "format('%s')",
    "format('%d', 1)",
    "format('%I', NULL)",
    "format_type(23)",
    "set_config('nope', '1', false)",
]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with (
        rtd_twin(tmp_path_factory.mktemp("twin")) as rtd,
        postgres_twin() as postgres,
        rtd.connect() as ours,
        postgres.connect() as theirs,
    ):
        yield ours, theirs


def answer(connection, query, parameters=None):
    """The names of the columns, and the rows as text."""
    result = connection.execute(query, parameters).pgresult
    columns = range(result.nfields)
    rows = [[result.get_value(row, column) for column in columns] for row in range(result.ntuples)]
    return [result.fname(column) for column in columns], rows


@pytest.mark.parametrize("query", [*GRAFANA, *METABASE, *TABLES, *(f"SELECT {text}" for text in EXPRESSIONS)])
def test_a_query_gives_the_same_answer(both, query):
    ours, theirs = both
    assert answer(ours, query) == answer(theirs, query)


@pytest.mark.parametrize(
    ("query", "parameters"),
    [
        ("SELECT relname FROM pg_class WHERE oid = $1::regclass", ['"Büro"."Odd-Name"']),
        ("SELECT $1::regtype, to_regclass($2), has_table_privilege($3, $4)", ["int8", "nope", "orders", "select"]),
        ("SELECT format_type($1, $2), current_setting($3), pg_get_expr(NULL, $4)", ["1043", "9", "timezone", "1"]),
        ("SELECT set_config($1, $2 || '!', false)", ["my.greeting", "it's"]),
    ],
)
def test_parameters_give_the_same_answer(both, query, parameters):
    ours, theirs = both
    assert answer(ours, query, parameters) == answer(theirs, query, parameters)


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault_has_the_same_sqlstate(both, text):
    def sqlstate(connection):
        with pytest.raises(psycopg.Error) as raised:
            connection.execute(f"SELECT {text}")
        return raised.value.sqlstate

    ours, theirs = both
    assert sqlstate(ours) == sqlstate(theirs)


def test_names_follow_the_search_path(both):
    query = "SELECT current_schemas(true), to_regclass('lines'), to_regclass('orders'), 'default.orders'::regclass"
    answers = []
    for connection in both:
        with connection.transaction():
            connection.execute("SELECT set_config('search_path', 'missing, shop', true)")
            answers.append(answer(connection, query))
    assert answers[0] == answers[1]
