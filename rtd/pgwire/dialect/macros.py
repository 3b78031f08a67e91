"""The macros that translations call. Their names start with `postgres_`, which `fill` relies on."""

_DEFINITIONS = {
    # PostgreSQL keeps numerics in base 10,000, and chooses a quotient's scale by the operands' first such digits.
    # A magnitude is the weight of the first digit, plus that digit as a fraction. The float that it is taken from is
    # made a little larger, so that it is neither zero nor just below a round number.
    "magnitude(x)": "floor(log10(x) / 4) + floor(x / pow(1e4, floor(log10(x) / 4))) / 1e4",
    "weight(a, b)": """
        invoke(
            lambda x, y: floor(postgres_magnitude(x) - postgres_magnitude(y) - 5e-5)::INTEGER,
            abs(a) * 1000000000000001e-15 + 1e-60, abs(b) * 1000000000000001e-15 + 1e-60)""",
    "power_of_ten(n)": f"('{[10**n for n in range(39)]}'::HUGEINT[])[n + 1]",
    # Both give `a * 10 ^ shift / b` as the nearest integer. The long one takes as many digits at a time as fit.
    "short_division(a, b, shift)": """
        CASE WHEN shift >= 0 THEN (a * postgres_power_of_ten(shift) + (b >> 1)) // b
        ELSE (a // b // postgres_power_of_ten(-1 - shift) + 5) // 10 END""",
    "long_division(a, b, shift)": """
        CASE WHEN shift < 0 OR (a + 1) * pow(10, shift) < 5e37 THEN postgres_short_division(a, b, shift)
        ELSE (5 + list_reduce(
            list_transform(
                range(shift + 1, 0, least(length(b::VARCHAR) - 38, -1)),
                lambda rest: [postgres_power_of_ten(least(rest, greatest(38 - length(b::VARCHAR), 1)))]),
            lambda done, step: [done[1] * step[1] + done[2] * step[1] // b, done[2] * step[1] % b],
            [a // b, a % b])[1]) // 10 END""",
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
    "json_key(key)": r"""
        CASE key WHEN '' THEN '/' ELSE '$."' || replace(replace(key, '\', '\\'), '"', '\"') || '"' END""",
    # A number is a position in an array, where a negative one counts from the end, and a key in an object.
    "json_at(x, keys)": r"""
        list_reduce(keys, lambda part, key: json_extract(part,
            CASE WHEN json_type(part) = 'ARRAY' AND regexp_matches(key, '^-?\d{1,9}$')
            THEN '$[' || replace(key, '-', '#-') || ']' ELSE postgres_json_key(key) END
        )::VARCHAR, x::VARCHAR)::JSON""",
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
    # ICU would take the clock ahead of the days when it goes back, and the earlier of two equal times.
    "shifted(moment, calendar, clock)": """
        CASE WHEN calendar::VARCHAR = '00:00:00' THEN moment ELSE (moment::TIMESTAMP + calendar)::TIMESTAMPTZ END
        + clock""",
    # ICU takes three letters for a place, and counts the hours of `UTC+2` to the east.
    "zone(name)": r"""
        CASE WHEN regexp_matches(name, '(?i)^([a-z]{3}$|[a-z]*[-+]?\d+(:\d+)?$)')
            AND upper(name) NOT IN ('UTC', 'UCT', 'GMT', 'EST', 'MST', 'HST', 'PRC', 'ROK')
        THEN error('0A000: the time zone "' || name || '" is not supported here; use a name such as Europe/Oslo')
        ELSE name END""",
    # DuckDB would read 01/02/03 as in the year 1, overlook PM, and take PST for a place.
    "iso_moment(t)": r"""
        CASE WHEN NOT regexp_matches(t, '(?i)^\s*(\d{4,}[-/]\d\d?[-/]\d\d?([ T]\d\d?:\d\d(:\d\d(\.\d+)?)?'
            || '(Z|[-+]\d\d(:?\d\d){0,2}| UTC| GMT| \w+/[\w/]+)?)?|-?infinity|epoch)\s*$')
        THEN error('22007: text that is not a constant must be a date or time in ISO 8601, not "' || t || '"')
        ELSE t END""",
    # A timestamp with nanoseconds counts as text, although DuckDB holds it otherwise.
    "moment(t)": r"""
        postgres_iso_moment(regexp_replace(regexp_replace(t::VARCHAR,
            '^(\d{4})(\d\d)(\d\d)$', '\1-\2-\3'), '^(\d\d?)/(\d\d?)/(\d{4})\b', '\3-\1-\2'))""",
    "json_number(x)": """
        CASE WHEN json_type(x) NOT IN ('BIGINT', 'UBIGINT', 'DOUBLE', 'HUGEINT', 'NULL')
        THEN error('22023: cannot cast a jsonb value that is not a number to one') ELSE x ->> '$' END""",
    # RE2 has other letters for some escapes. A pair of backslashes is none, so the text is split at those.
    "pattern(p)": r"""
        list_aggregate(list_transform(string_split(p, '\\'), lambda piece:
            replace(replace(regexp_replace(replace(replace(piece, '\b', '\x08'), '\B', '\x5c'),
                '\\[ymM]|\[\[:[<>]:\]\]', '\\b', 'g'), '\Y', '\B'), '\Z', '\z')
        ), 'string_agg', '\\')""",
    "replacement(r)": r"""
        list_aggregate(list_transform(string_split(r, '\\'), lambda piece:
            replace(regexp_replace(piece, '\\([^1-9&]|$)', '\\\\\1', 'g'), '\&', '\0')
        ), 'string_agg', '\\')""",
    "record_item(t)": r"""
        CASE WHEN regexp_matches(t, '^$|[(),"\\\s]') THEN '"' || regexp_replace(t, '(["\\])', '\1\1', 'g') || '"'
        ELSE t END""",
    "months(x)": "12 * date_part('year', x) + date_part('month', x)",
    "clock(x)": "epoch_us(x) - (30 * postgres_months(x) + date_part('day', x)) * 86400000000",
}

MACROS = tuple(f"CREATE MACRO postgres_{head} AS ({body.strip()})" for head, body in _DEFINITIONS.items())
