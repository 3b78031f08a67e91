"""Functions and operators of text and bytes, with LIKE and regular expressions."""

import re
from functools import partial

from rtd.pgwire.catalog.identifiers import KEYWORDS, PLAIN_NAME
from rtd.pgwire.dialect.casts import convert, joined, printed
from rtd.pgwire.dialect.overloads import Rule
from rtd.pgwire.dialect.typed import Value, fill, string, unsupported
from rtd.pgwire.types import BOOL, INT4, TEXT
from rtd.sql.statement import StatementError

# A bracket that is not closed takes the rest of the text, so that no part is scanned twice.
_PATTERN_PIECE = re.compile(r"\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*+\]?|\((?!\?)", re.DOTALL)
_SIMILAR_PIECE = r"\[\^?\]?(?:\[:\w+:\]|[^\]])*+\]?|."
_FORMAT_PIECE = re.compile(r"%(?:(\d+)\$)?(-?\d+)?(.?)|[^%]+", re.DOTALL)
_IDENTIFIER = (
    f"CASE WHEN regexp_full_match({{0}}, '{PLAIN_NAME}') "
    f"AND NOT list_contains(string_split('{' '.join(sorted(KEYWORDS))}', ' '), {{0}}) THEN {{0}} "
    """ELSE '"' || replace({0}, '"', '""') || '"' END"""
)
_NULL_NAME = "error('22004: null values cannot be formatted as an SQL identifier')"
_LITERAL = r"""
    (CASE WHEN contains({0}, '\') THEN 'E' ELSE '' END
    || chr(39) || replace(replace({0}, '\', '\\'), chr(39), repeat(chr(39), 2)) || chr(39))"""


def _literal_text(value: Value) -> str | None:
    """A parameter is not read, so that one translation serves all of its values."""
    return value.text if value.constant and value.sql.startswith("'") else None


def _like(operator: str, text: Value, pattern: Value, escape: Value | None = None) -> str:
    if escape is None and "\\" not in (_literal_text(pattern) or "\\"):
        return f"({{0}} {operator} {{1}})"
    return f"({{0}} {operator} {{1}} ESCAPE {'{2}' if escape else string(chr(92))})"


def _escaped(macro: str, value: Value) -> str:
    """A pattern or a replacement with RE2's escapes. RE2 refuses what it lacks, such as back references."""
    text = _literal_text(value)
    is_plain = text is not None and "\\" not in text and "[[:" not in text
    return value.sql if is_plain else f"postgres_{macro}({value.sql})"


def _pattern(value: Value) -> str:
    return _escaped("pattern", value)


def _options(flags: Value | None, allowed: str = "") -> str:
    given = flags.text if flags else ""
    if strange := set(given) - set(f"ics{allowed}"):
        raise unsupported(f"the flag {min(strange)} of a regular expression here")
    # In PostgreSQL, a dot also matches a newline.
    return string(f"{given}s")


def _matches(options: str, is_negated: bool, text: Value, pattern: Value) -> Value:
    return Value(f"({'NOT ' * is_negated}regexp_matches({text.sql}, {_pattern(pattern)}, '{options}'))", BOOL)


def _group_count(pattern: Value) -> int:
    return sum(piece[0] == "(" for piece in _PATTERN_PIECE.finditer(pattern.text))


def _regexp_replace(text: Value, pattern: Value, replacement: Value, flags: Value | None = None) -> Value:
    whole = _escaped("replacement", replacement)
    return Value(f"regexp_replace({text.sql}, {_pattern(pattern)}, {whole}, {_options(flags, 'g')})", TEXT)


def regexp_matches(text: Value, pattern: Value, flags: Value | None = None) -> Value:
    """A list of all matches, or of the first alone, each of which is a list of its groups."""
    options = _options(flags, "g").replace("g", "")
    groups = range(1, _group_count(pattern) + 1) or [0]
    found = [f"regexp_extract_all({{0}}, {{1}}, {group}, {options})" for group in groups]
    members = ", ".join(f"_match[{number}]" for number in range(1, len(found) + 1))
    matches = f"list_transform(list_zip({', '.join(found)}), lambda _match: [{members}])"
    template = matches if flags and "g" in flags.text else f"list_slice({matches}, 1, 1)"
    return Value(fill(template, text.sql, _pattern(pattern)), TEXT.array)


def _regexp_match(*arguments: Value) -> Value:
    return Value(f"list_extract({regexp_matches(*arguments).sql}, 1)", TEXT.array)


def _regexp_substring(text: Value, pattern: Value) -> Value:
    return Value(f"list_extract({_regexp_match(text, pattern).sql}, 1)", TEXT)


def regexp_split(text: Value, pattern: Value, flags: Value | None = None) -> Value:
    return Value(f"string_split_regex({text.sql}, {_pattern(pattern)}, {_options(flags)})", TEXT.array)


def _all_matches(text: Value, pattern: Value) -> str:
    return f"regexp_extract_all({text.sql}, {_pattern(pattern)}, 0, 's')"


def _regexp_like(text: Value, pattern: Value, flags: Value | None = None) -> Value:
    return Value(f"regexp_matches({text.sql}, {_pattern(pattern)}, {_options(flags)})", BOOL)


def _similar(pattern: Value, escape: Value | None = None) -> Value:
    """The regular expression for a pattern of SIMILAR TO."""
    mark = escape.text if escape else "\\"
    special = {"%": ".*", "_": ".", ".": r"\.", "^": r"\^", "$": r"\$", "\\": r"\\"}
    pieces = re.findall(f"{re.escape(mark)}.|{_SIMILAR_PIECE}" if mark else _SIMILAR_PIECE, pattern.text, re.DOTALL)
    body = "".join(f"\\{piece[1]}" if piece[0] == mark and piece[1:] else special.get(piece, piece) for piece in pieces)
    return Value(string(f"^(?:{body})$"), TEXT)


def _concat(*values: Value) -> Value:
    return Value(f"concat({', '.join(map(printed, values))})", TEXT)


def _concat_ws(separator: Value, *values: Value) -> Value:
    return Value(f"concat_ws({', '.join([separator.sql, *map(printed, values)])})", TEXT)


def _append(left: Value, right: Value) -> Value:
    return Value(f"({convert(left, TEXT).sql} || {convert(right, TEXT).sql})", TEXT)


def _quoted(value: Value) -> Value:
    return Value(fill(_LITERAL, convert(value, TEXT).sql), TEXT)


def _format(form: Value, *values: Value) -> Value:
    pieces, at = ["''"], 0
    for piece in _FORMAT_PIECE.finditer(form.text):
        if piece[3] in (None, "%"):
            pieces.append(string(piece[3] or piece[0]))
            continue
        at = int(piece[1] or at + 1)
        if piece[3] not in ("s", "I", "L") or not 1 <= at <= len(values):
            raise StatementError(f"format has no argument or no type for {piece[0]}", "22023")
        template = {
            "s": "coalesce({0}, '')",
            "I": f"coalesce({_IDENTIFIER}, {_NULL_NAME})",
            "L": f"coalesce({_LITERAL}, 'NULL')",
        }[piece[3]]
        text = fill(template, printed(values[at - 1]))
        if width := int(piece[2] or 0):
            padding = f"repeat(' ', {abs(width)} - length({{0}}))"
            text = fill(f"({padding} || {{0}})" if width > 0 else f"({{0}} || {padding})", text)
        pieces.append(text)
    return Value(f"concat({', '.join(pieces)})", TEXT)


def _coded(templates: dict[str, str], _: Value, name: Value) -> str:
    if (template := templates.get(name.text.lower().replace("-", ""))) is None:
        raise unsupported(f"the encoding {name.text}")
    return template


def _padded(side: str, fill_text: str) -> str:
    size = "greatest({1}, 0)"
    return (
        f"CASE WHEN {{1}} IS NULL THEN NULL WHEN {fill_text} = '' THEN left({{0}}, {size}) "
        f"ELSE {side}pad({{0}}, {size}, {fill_text}) END"
    )


_LIKES = {"~~": "LIKE", "!~~": "NOT LIKE", "~~*": "ILIKE", "!~~*": "NOT ILIKE"}
_BASE64 = r"rtrim(regexp_replace(to_base64({0}), '(.{76,76})', '\1' || chr(10), 'g'), chr(10))"
_WORDS = r"list_transform(regexp_extract_all({0}, '[\pL\pN]+|[^\pL\pN]+'), lambda _w: upper(_w[1]) || lower(_w[2:]))"
SPLIT = """
    CASE WHEN {0} IS NULL THEN NULL WHEN {0} = '' THEN [] WHEN {1} = '' THEN [{0}]
    ELSE string_split({0}, coalesce({1}, '')) END"""

RULES: dict[str, Rule] = {
    "||(text, text) text": "({0} || {1})",
    "||(bytea, bytea) bytea": "({0} || {1})",
    "||(text, any)": _append,
    "||(any, text)": _append,
    "^@(text, text) bool": "starts_with({0}, {1})",
    **{f"{op}({kind}, text) bool": partial(_like, word) for op, word in _LIKES.items() for kind in ("text", "bpchar")},
    **{f"{name}(text, text, text) bool": partial(_like, name.upper()) for name in ("like", "ilike")},
    **{
        f"{'!' * n}~{star}({kind}, text)": partial(_matches, "is" if star else "s", bool(n))
        for kind in ("text", "bpchar")
        for n in (0, 1)
        for star in ("", "*")
    },
    **{f"{name}(text) text": f"{name}({{0}})" for name in ("lower", "upper", "md5")},
    **{f"{name}(text, int4) text": f"{name}({{0}}, {{1}})" for name in ("left", "right", "repeat")},
    **{f"{name}(text, text, text) text": f"{name}({{0}}, {{1}}, {{2}})" for name in ("replace", "translate")},
    **{f"{side}trim(text) text": f"{side.strip('b')}trim({{0}}, ' ')" for side in "blr"},
    **{f"{side}trim(text, text) text": f"{side.strip('b')}trim({{0}}, {{1}})" for side in "blr"},
    **{f"{side}pad(text, int4) text": _padded(side, "' '") for side in "lr"},
    **{f"{side}pad(text, int4, text) text": _padded(side, "{2}") for side in "lr"},
    "length char_length character_length(text) int4": "length({0})",
    "length octet_length(bytea) int4": "octet_length({0})",
    "octet_length(text) int4": "strlen({0})",
    "octet_length(bpchar) int4": "strlen({0})",
    "bit_length(text) int4": "8 * strlen({0})",
    "ascii(text) int4": "ascii({0})",
    "chr(int4) text": "CASE WHEN {0} = 0 THEN error('54000: null character not permitted') ELSE chr({0}) END",
    "reverse(text) text": joined("list_reverse(regexp_extract_all({0}, '(?s).'))", "''"),
    "initcap(text) text": joined(_WORDS, "''"),
    "strpos position(text, text) int4": "strpos({0}, {1})",
    "starts_with(text, text) bool": "starts_with({0}, {1})",
    "substring(text, text!) text": _regexp_substring,
    **{
        f"substr substring({kind}, int4) {kind}": "postgres_slice({0}, CAST({1} AS BIGINT), 4294967296)"
        for kind in ("text", "bytea")
    },
    **{
        f"substr substring({kind}, int4, int4) {kind}": "postgres_slice({0}, CAST({1} AS BIGINT), {2})"
        for kind in ("text", "bytea")
    },
    "overlay(text, text, int4) text": "(postgres_slice({0}, 1, {2} - 1) || {1} || substr({0}, {2} + length({1})))",
    "overlay(text, text, int4, int4) text": """
        (postgres_slice({0}, 1, {2} - 1) || {1} || postgres_slice({0}, {2} + {3}, 4294967296))""",
    "split_part(text, text, int4) text": """
        CASE WHEN {2} = 0 THEN error('22023: field position must not be zero')
        WHEN {0} IS NULL OR {1} IS NULL OR {2} IS NULL THEN NULL
        WHEN {1} <> '' THEN split_part({0}, {1}, {2}) WHEN abs({2}) = 1 THEN {0} ELSE '' END""",
    "string_to_array(text, text) _text": SPLIT,
    "string_to_array(text, text, text) _text": f"list_transform({SPLIT}, lambda _t: nullif(_t, {{2}}))",
    "concat(any, any...)": _concat,
    "concat_ws(text, any, any...)": _concat_ws,
    "format(text!, any...) text": _format,
    "quote_ident(text) text": _IDENTIFIER,
    "quote_literal(any)": _quoted,
    "quote_nullable(any)": lambda value: Value(f"coalesce({_quoted(value).sql}, 'NULL')", TEXT),
    "to_hex(int4) text": "lower(hex(CAST({0} AS BIGINT) & 4294967295))",
    "to_hex(int8) text": "lower(hex({0}))",
    "get_byte(bytea, int4) int4": """
        CASE WHEN {1} < 0 OR {1} >= octet_length({0}) THEN error('2202E: index ' || {1} || ' is out of the valid range')
        ELSE '0x' || substr(hex({0}), 2 * {1} + 1, 2) END""",
    "md5(bytea) text": "md5({0})",
    "sha256(bytea) bytea": "unhex(sha256({0}))",
    "encode(bytea, text!) text": partial(_coded, {"hex": "lower(hex({0}))", "base64": _BASE64}),
    "decode(text, text!) bytea": partial(
        _coded, {"hex": "unhex({0})", "base64": "from_base64(replace({0}, chr(10), ''))"}
    ),
    "convert_to(text, text!) bytea": partial(_coded, {"utf8": "encode({0})"}),
    "convert_from(bytea, text!) text": partial(_coded, {"utf8": "decode({0})"}),
    "gen_random_uuid() uuid": "gen_random_uuid()",
    "similar_to_escape(text!) text": _similar,
    "similar_to_escape(text!, text!) text": _similar,
    "regexp_replace(text, text, text) text": _regexp_replace,
    "regexp_replace(text, text, text, text!) text": _regexp_replace,
    "regexp_match(text, text!) _text": _regexp_match,
    "regexp_match(text, text!, text!) _text": _regexp_match,
    "regexp_like(text, text) bool": _regexp_like,
    "regexp_like(text, text, text!) bool": _regexp_like,
    "regexp_split_to_array(text, text) _text": regexp_split,
    "regexp_split_to_array(text, text, text!) _text": regexp_split,
    "regexp_count(text, text)": lambda *arguments: Value(f"CAST(len({_all_matches(*arguments)}) AS INTEGER)", INT4),
    "regexp_substr(text, text)": lambda *arguments: Value(f"list_extract({_all_matches(*arguments)}, 1)", TEXT),
}
