"""Quoting names and taking them apart, by PostgreSQL's rules. `macros` takes apart those that a query works out."""

import re

from rtd.sql import names

_RESERVED = """
all analyse analyze and any array as asc asymmetric both case cast check collate column constraint create
current_catalog current_date current_role current_time current_timestamp current_user default deferrable desc distinct
do else end except false fetch for foreign from grant group having in initially intersect into lateral leading limit
localtime localtimestamp not null offset on only or order placing primary references returning select session_user some
symmetric system_user table then to trailing true union unique user using variadic when where window with
"""
_FOR_FUNCTIONS_AND_TYPES = """
authorization binary collation concurrently cross current_schema freeze full ilike inner is isnull join left like
natural notnull outer overlaps right similar tablesample verbose
"""
_FOR_COLUMNS = """
between bigint bit boolean char character coalesce dec decimal exists extract float greatest grouping inout int integer
interval json_array json_arrayagg json_object json_objectagg least national nchar none normalize nullif numeric out
overlay position precision real row setof smallint substring time timestamp treat trim values varchar xmlattributes
xmlconcat xmlelement xmlexists xmlforest xmlnamespaces xmlparse xmlpi xmlroot xmlserialize xmltable
"""
KEYWORDS = {
    word: category
    for category, words in {"R": _RESERVED, "T": _FOR_FUNCTIONS_AND_TYPES, "C": _FOR_COLUMNS}.items()
    for word in words.split()
}
"""The keywords that must be quoted to be names, with PostgreSQL's code for the category of each."""

# Python and DuckDB read these patterns alike.
PLAIN_NAME = "[a-z_][a-z0-9_]*"
PART = r'"(?:[^"]|"")+"|(?:[A-Za-z_]|[^\x00-\x7f])(?:[A-Za-z0-9_$]|[^\x00-\x7f])*'
LOOSE_PART = r'"(?:[^"]|"")+"|[^\s."]+'
"""A cast takes a name such as `2024-sales` without quotes, where `parse_ident` does not."""
TYPE_SPELLINGS = (
    (r"\([^()]*\)", " "),
    (r"\s*(\[[0-9]*\]\s*)+", "[]"),
    (r"\s+", " "),
    (r'^ ?("?pg_catalog"?\.)?| $', ""),
)
"""Replacing each of these in turn leaves what tells one type from another."""
SEPARATOR = "\x1f"


def qualified(part: str) -> str:
    """The pattern of such parts with dots between them."""
    return rf"\s*(?:{part})\s*(?:\.\s*(?:{part})\s*)*"


def quote(name: str) -> str:
    is_plain = re.fullmatch(PLAIN_NAME, name) and name not in KEYWORDS
    return name if is_plain else names.quote(name)


def key_of(*parts: str) -> str:
    """A qualified name as one text, which is the same for all of its spellings."""
    return SEPARATOR.join(parts)


def name_key(text: str) -> str | None:
    if not re.fullmatch(qualified(LOOSE_PART), text, re.ASCII):
        return None
    parts = re.findall(LOOSE_PART, text, re.ASCII)
    return key_of(*(part[1:-1].replace('""', '"') if part[0] == '"' else names.folded(part) for part in parts))


def type_key(text: str) -> str:
    key = " ".join(names.folded(text).split())
    for pattern, replacement in TYPE_SPELLINGS:
        key = re.sub(pattern, replacement, key)
    return key
