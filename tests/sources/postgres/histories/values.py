"""The column types of the histories, and SQL that makes a value of each from a whole number."""

PRELUDE = (
    "CREATE TYPE mood AS ENUM ('sad', 'ok', 'glad')",
    "CREATE TYPE pair AS (x integer, y text, m mood)",
    "CREATE DOMAIN amount AS integer DEFAULT 7",
    "CREATE DOMAIN feeling AS mood",
    "CREATE SEQUENCE counter",
    # It is too long for a row and does not compress, so PostgreSQL moves it to the TOAST table.
    "CREATE FUNCTION large(n bigint) RETURNS text LANGUAGE sql"
    " RETURN (SELECT string_agg(md5(n || '.' || i), '') FROM generate_series(1, 80) i)",
)
_MOOD = "(enum_range(NULL::mood))[1 + {n} % 3]"
_VALUES = {
    "smallint": "{n} % 30000",
    "integer": "{n} - 3",
    "bigint": "{n} * 3000000000",
    "oid": "{n}::bigint",
    "real": "{n} / 10.0",
    "double precision": "{n} / 7.0",
    "numeric(8,2)": "{n} / 8.0",
    "numeric(12,2)": "{n} * 1000.01",
    "numeric(12,4)": "{n} / 16.0",
    "numeric": "{n} * 1.50",
    "boolean": "{n} % 2 = 0",
    "text": "(ARRAY['v', 'é \"', E'\\\\N,\\n', ' '])[1 + {n} % 4] || {n}",
    "character varying(12)": "repeat('w', ({n} % 3)::int) || {n}",
    "character varying(40)": "nullif(repeat(' ', ({n} % 3)::int), ' ') || 'x' || {n}",
    "character(8)": "{n}",
    "bytea": "int8send({n})",
    "date": "date '2020-01-01' + {n}::int",
    "timestamp without time zone": "timestamp '2020-01-01' + {n} * interval '1.000001 s'",
    "timestamp with time zone": "timestamptz '2020-01-01Z' + {n} * interval '1 h'",
    "uuid": "md5({n}::text)",
    "jsonb": "jsonb_build_object('n', {n})",
    "cidr": "inet '10.0.0.0' + {n}",
    "inet": "inet '10.0.0.0' + {n}",
    "integer[]": "ARRAY[{n}, NULL]",
    "bigint[]": "ARRAY[{n}]",
    "text[]": "ARRAY['a b', {n}::text, 'NULL']",
    "mood": _MOOD,
    "mood[]": f"ARRAY[{_MOOD}]",
    "feeling": _MOOD,
    "pair": "jsonb_populate_record(NULL::pair, jsonb_build_object('x', {n}, 'y', 'y', 'z', 1, 'm', " + _MOOD + "))",
    "amount": "{n}",
}
# The usual types are drawn more often, and so are those that other steps alter.
TYPES = (*_VALUES, *["integer", "text"] * 5, *["mood", "pair", "amount", "character varying(12)", "numeric(8,2)"] * 2)
KEY_TYPES = ("integer", "integer", "integer", "bigint", "text", "character varying(12)", "uuid")

WIDENINGS = {
    "character varying(12)": ("character varying(40)", "text"),
    "character varying(40)": ("text",),
    "numeric(8,2)": ("numeric(12,2)",),
}
"""Changes of type that rewrite nothing, and leave each value as it is."""
RELABELINGS = {
    "integer": ("oid", "amount"),
    "amount": ("integer",),
    "cidr": ("inet",),
    "mood": ("feeling",),
    "numeric(8,2)": ("numeric",),
    "numeric(12,2)": ("numeric",),
    "timestamp without time zone": ("timestamp with time zone",),
    "timestamp with time zone": ("timestamp without time zone",),
}
"""Changes that rewrite no table either, though most change what a value is or how it is printed."""
CASTS = {
    "smallint": ("integer", "bigint"),
    "integer": ("bigint", "bigint", "numeric(12,2)", "double precision"),
    "real": ("double precision",),
    "double precision": ("real", "integer"),
    "numeric(8,2)": ("numeric(12,4)", "integer"),
    "numeric(12,4)": ("numeric(12,2)",),
    "numeric": ("numeric(12,2)",),
    "character varying(12)": ("character(8)",),
    "date": ("timestamp without time zone",),
    "timestamp without time zone": ("date",),
    "integer[]": ("bigint[]", "text[]"),
}
"""Changes that rewrite the table, and need no USING. So does a change of any other type to text."""
UNFIT = {
    "date": "infinity",
    "timestamp without time zone": "infinity",
    "timestamp with time zone": "-infinity",
    "numeric(8,2)": "NaN",
    "numeric(12,2)": "NaN",
    "numeric(12,4)": "NaN",
}
"""Values that rtd's type for the column cannot hold."""


def value(kind, number):
    """An expression of that type. A type that a migration has renamed has only null."""
    return f"({_VALUES.get(kind, 'NULL').format(n=f'({number})')})::{kind}"


def number_from(expression):
    """A number that follows from a value or a row of any type."""
    return f"abs(hashtext({expression}::text) % 9000) + 1000"
