"""The macros that translations call. Their names start with `postgres_`, which `fill` relies on."""

_DEFINITIONS = {
    # PostgreSQL keeps numerics in base 10,000, and chooses a quotient's scale by the operands' first such digits.
    # This is the weight of the first digit, plus that digit as a fraction. Adding 1e-40 keeps zero from the logarithm.
    "magnitude(x)": "floor(log10(x + 1e-40) / 4) + floor(x / pow(1e4, floor(log10(x + 1e-40) / 4))) / 1e4",
    "trim_zeros(t)": "CASE WHEN contains(t, '.') THEN rtrim(rtrim(t, '0'), '.') ELSE t END",
    "float_text(x, digits)": r"""
        CASE WHEN isnan(x) THEN 'NaN'
        WHEN isinf(x) THEN replace(x::VARCHAR, 'inf', 'Infinity')
        WHEN abs(x) >= pow(10, digits) AND NOT contains(x::VARCHAR, 'e') THEN
            regexp_replace(
                regexp_replace(replace(x::VARCHAR, '.', ''), '^(-?\d)(\d*?)0*$', '\1.\2'), '\.$', ''
            ) || printf('e+%02d', strpos(ltrim(x::VARCHAR, '-'), '.') - 2)
        ELSE regexp_replace(x::VARCHAR, '\.0$', '') END""",
    "interval_text(x)": r"""
        regexp_replace(
            regexp_replace(replace(x::VARCHAR, 'month', 'mon'), '(-1 (?:year|mon|day))\b', '\1s', 'g'),
            '(-\d+ [a-z]+ )(\d)', '\1+\2', 'g')""",
    "array_item(t)": r"""
        CASE WHEN t IS NULL THEN 'NULL'
        WHEN regexp_matches(t, '(?i)^$|^null$|[{},"\\\s]') THEN '"' || regexp_replace(t, '(["\\])', '\\\1', 'g') || '"'
        ELSE t END""",
    "array_items(t)": r"""
        CASE WHEN NOT regexp_matches(t, '^\s*\{(?:"(?:[^"\\]|\\.)*"|[^"{}])*\}\s*$')
        THEN error('22P02: malformed array literal, or one of several dimensions: "' || t || '"')
        ELSE list_transform(
            regexp_extract_all(t, '"(?:[^"\\]|\\.)*"|[^\s,{}"](?:[^,{}"]*[^\s,{}"])?'),
            lambda item: CASE WHEN upper(item) <> 'NULL' THEN regexp_replace(item, '\\(.)|"', '\1', 'g') END
        ) END""",
    "jsonb_text(x)": r"""
        left(regexp_replace(x::VARCHAR || ',', '((?:"(?:[^"\\]|\\.)*"|[^",:])*[,:])', '\1 ', 'g'), -2)""",
    "json_key(key)": "'$.\"' || replace(replace(key, '\\', '\\\\'), '\"', '\\\"') || '\"'",
    "json_path(keys)": """
        list_reduce(
            list_transform(keys, lambda key: '/' || replace(replace(key, '~', '~0'), '/', '~1')),
            lambda path, key: path || key, '')""",
    "integer(t, name)": r"""
        CASE WHEN NOT regexp_matches(t, '^\s*[-+]?\d+\s*$')
        THEN error('22P02: invalid input syntax for type ' || name || ': "' || t || '"') ELSE t END""",
    "boolean(t)": r"""
        CASE WHEN regexp_matches(t, '(?i)^\s*(t|tr|tru|true|y|ye|yes|on|1)\s*$') THEN true
        WHEN regexp_matches(t, '(?i)^\s*(f|fa|fal|fals|false|n|no|of|off|0)\s*$') THEN false
        WHEN t IS NOT NULL THEN error('22P02: invalid input syntax for type boolean: "' || t || '"') END""",
    "bytea(t)": r"""
        CASE WHEN starts_with(t, '\x') THEN unhex(substr(t, 3))
        WHEN contains(t, '\') THEN error('0A000: the escape format of bytea is supported only in constants')
        ELSE encode(t) END""",
    "finite(x)": "CASE WHEN isinf(x) THEN error('22003: value out of range: overflow') ELSE x END",
    "any(tests)": """
        CASE WHEN list_contains(tests, true) THEN true WHEN list_count(tests) = len(tests) THEN false END""",
    "slice(x, start, size)": """
        CASE WHEN size < 0 THEN error('22011: negative substring length not allowed')
        WHEN start + size IS NOT NULL THEN x[greatest(start, 1):greatest(start + size - 1, 0)] END""",
    "span(micros)": "to_days((micros // 86400000000)::INTEGER) + to_microseconds(micros % 86400000000)",
    "months(x)": "12 * date_part('year', x) + date_part('month', x)",
    "clock(x)": "epoch_us(x) - (30 * postgres_months(x) + date_part('day', x)) * 86400000000",
}

MACROS = tuple(f"CREATE MACRO postgres_{head} AS ({body.strip()})" for head, body in _DEFINITIONS.items())
