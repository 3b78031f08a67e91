"""The functions of the catalog, each as a signature and the expression that stands for a call.

A parameter's type is one of PostgreSQL's, `any`, or a kind of `references`, whose argument arrives as an OID.
"""

import re
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from sqlglot import exp

from rtd.pgwire.catalog import lookups
from rtd.pgwire.catalog.lookups import Lookup
from rtd.pgwire.catalog.nodes import Operand, again, call, cast, equals, is_null, macro, when
from rtd.pgwire.catalog.pg_catalog import UTF8
from rtd.pgwire.catalog.scene import ROLE_OID, TABLE_PRIVILEGES
from rtd.pgwire.context import Context

_Body = Callable[..., Operand]


class Function(NamedTuple):
    parameters: tuple[str, ...]
    result: str
    body: _Body


def _always(value: Operand) -> _Body:
    return lambda *_: value


def _macro(name: str, *more: Operand) -> _Body:
    return lambda *arguments: macro(name, *arguments, *more)


def _description(oid: exp.Expr, number: Operand = 0) -> exp.Expr:
    return lookups.descriptions.subquery(cast(macro("column_key", oid, number), "bigint"))


def _index_definition(oid: exp.Expr, number: Operand = 0, is_pretty: Operand = False) -> exp.Expr:
    return lookups.index_definitions.subquery(cast(macro("index_key", oid, number, is_pretty), "bigint"))


def _setting(name: exp.Expr, may_be_missing: Operand = False) -> exp.Expr:
    return macro("setting", lookups.settings.subquery(call("lower", again(name))), name, may_be_missing)


def _user_name(oid: exp.Expr) -> exp.Expr:
    return call("coalesce", lookups.user_names.subquery(again(oid)), cast(macro("unknown_user", oid), "text"))


def _is_known(names: Lookup) -> _Body:
    """All types and functions are in `pg_catalog`, so each that exists is visible."""
    return lambda oid: when(is_null(names.subquery(oid)), None, True)


def _has_privilege(held: Lookup, known: str) -> _Body:
    return lambda oid, asked: macro("has_privilege", held.subquery(oid), asked, known)


def _has_always(held: str, known: str) -> _Body:
    return lambda _, asked: macro("has_privilege", call("string_to_array", held, " "), asked, known)


_has_any_column_privilege = _has_privilege(lookups.table_privileges, "SELECT INSERT UPDATE REFERENCES")


def _has_column_privilege(oid: exp.Expr, column: exp.Expr, asked: exp.Expr) -> exp.Expr:
    exists = cast(macro("has_column", lookups.column_names.subquery(again(oid)), cast(column, "text")), "boolean")
    return when(exists, _has_any_column_privilege(oid, asked))


def _has_role(role: exp.Expr, _: exp.Expr) -> exp.Expr:
    name = cast(role, "text")
    is_user = exp.Not(this=is_null(lookups.role_oids.subquery(again(name))))
    return exp.Or(this=is_user, expression=equals(name, str(ROLE_OID)))


_PRIVILEGES: dict[str, _Body] = {
    "has_table_privilege(regclass, text)": _has_privilege(lookups.table_privileges, " ".join(TABLE_PRIVILEGES)),
    "has_any_column_privilege(regclass, text)": _has_any_column_privilege,
    "has_column_privilege(regclass, any, text)": _has_column_privilege,
    "has_schema_privilege(schema, text)": _has_privilege(lookups.schema_privileges, "USAGE CREATE"),
    "has_database_privilege(database, text)": _has_privilege(
        lookups.database_privileges, "CONNECT CREATE TEMP TEMPORARY"
    ),
    "has_type_privilege(regtype, text)": _has_always("USAGE", "USAGE"),
    "has_function_privilege(any, text)": _has_always("EXECUTE", "EXECUTE"),
    "has_language_privilege(any, text)": _has_always("", "USAGE"),
    "has_sequence_privilege(regclass, text)": _has_always("", "USAGE SELECT UPDATE"),
    "has_server_privilege(any, text)": _has_always("", "USAGE"),
    "has_foreign_data_wrapper_privilege(any, text)": _has_always("", "USAGE"),
    "has_tablespace_privilege(any, text)": _has_always("", "CREATE"),
    "pg_has_role(any, text)": _has_role,
}

# What these describe does not exist in rtd. PostgreSQL too gives NULL for an OID that nothing has.
_OF_NOTHING = """
pg_get_expr(text, oid, boolean?) pg_get_viewdef(regclass, any?) pg_get_ruledef(oid, boolean?) pg_get_partkeydef(oid)
pg_get_triggerdef(oid, boolean?) pg_get_partition_constraintdef(oid) pg_get_serial_sequence(text, text)
pg_get_statisticsobjdef(oid) pg_get_statisticsobjdef_columns(oid) pg_get_functiondef(oid) pg_get_function_result(oid)
pg_get_function_arguments(oid) pg_get_function_identity_arguments(oid) shobj_description(oid, text)
"""

_DEFINITIONS: dict[str, _Body] = {
    **{f"{head} text": _always(None) for head in re.findall(r"\w+\(.*?\)", _OF_NOTHING)},
    **{f"{head} boolean": body for head, body in _PRIVILEGES.items()},
    "current_setting(text, boolean?) text": _setting,
    "format_type(oid, int) text": _macro("format_type"),
    "col_description(oid, int) text": _description,
    "obj_description(oid) text": _description,
    "obj_description(oid, text) text": lambda oid, catalog: when(equals(catalog, "pg_class"), _description(oid)),
    "pg_get_constraintdef(oid, boolean?) text": lambda oid, *_: lookups.constraint_definitions.subquery(oid),
    "pg_get_indexdef(oid) text": _index_definition,
    "pg_get_indexdef(oid, int, boolean) text": _index_definition,
    "pg_get_userbyid(oid) name": _user_name,
    "pg_table_is_visible(oid) boolean": lookups.visibility.subquery,
    "pg_type_is_visible(oid) boolean": _is_known(lookups.type_names),
    "pg_function_is_visible(oid) boolean": _is_known(lookups.function_names),
    "pg_collation_is_visible(oid) boolean": _always(True),
    "pg_opclass_is_visible(oid) boolean": _always(None),
    "pg_operator_is_visible(oid) boolean": _always(None),
    "pg_statistics_obj_is_visible(oid) boolean": _always(None),
    "pg_relation_is_publishable(regclass) boolean": _always(False),
    "pg_partition_ancestors(regclass) any": lambda _: call("unnest", cast("{}", "oid[]")),
    "pg_relation_size(regclass) bigint": lookups.sizes.subquery,
    "pg_relation_size(regclass, text) bigint": lambda oid, fork: when(
        equals(fork, "main"), lookups.sizes.subquery(oid), 0
    ),
    "pg_table_size(regclass) bigint": lookups.sizes.subquery,
    "pg_total_relation_size(regclass) bigint": lookups.sizes.subquery,
    "pg_database_size(database) bigint": lookups.sizes.subquery,
    "pg_indexes_size(regclass) bigint": _always(0),
    "pg_size_pretty(bigint) text": _macro("size_pretty"),
    "pg_tablespace_location(oid) text": _always(""),
    "pg_encoding_to_char(int) name": lambda code: when(equals(code, UTF8), "UTF8", ""),
    "pg_char_to_encoding(text) int": lambda name: when(equals(call("upper", name), "UTF8"), UTF8, -1),
    "getdatabaseencoding() name": _always("UTF8"),
    "pg_is_in_recovery() boolean": _always(False),
    "pg_my_temp_schema() oid": _always(0),
    "pg_is_other_temp_schema(oid) boolean": _always(False),
    # No session can hold an advisory lock.
    "pg_advisory_unlock_all() text": _always(""),
    "pg_advisory_unlock(bigint, int?) boolean": _always(False),
    "pg_advisory_unlock_shared(bigint, int?) boolean": _always(False),
    "parse_ident(text) text[]": _macro("parse_ident", True),
    "parse_ident(text, boolean) text[]": _macro("parse_ident"),
}

SESSION_VALUES: dict[str, tuple[str, Callable[[Context], Operand]]] = {
    "version": ("text", lambda context: f"PostgreSQL {context.settings['server_version']} (rtd)"),
    "current_database": ("name", lambda context: context.database),
    "current_catalog": ("name", lambda context: context.database),
    "current_user": ("name", lambda context: context.user),
    "session_user": ("name", lambda context: context.user),
    "pg_backend_pid": ("int", lambda context: context.process_id),
    "pg_client_encoding": ("name", lambda context: context.settings["client_encoding"]),
}
"""The functions without arguments whose values the session has, with their types."""


def _declare() -> dict[str, dict[int, Function]]:
    functions: dict[str, dict[int, Function]] = {}
    for signature, body in _DEFINITIONS.items():
        name, listed, result = re.split(r"\(|\) ", signature)
        parameters = tuple(re.findall(r"\w+", listed))
        forms = functions.setdefault(name, {})
        for count in range(len(parameters) - listed.count("?"), len(parameters) + 1):
            forms[count] = Function(parameters[:count], result, body)
        if signature.removesuffix(" boolean") in _PRIVILEGES:
            forms[len(parameters) + 1] = Function(("role", *parameters), result, _for_role(body))
    return functions


def _for_role(body: _Body) -> _Body:
    """The session's user is the only role, so any other has been refused as an argument."""
    return lambda _, *arguments: body(*arguments)


FUNCTIONS = _declare()
"""By name, and then by the number of arguments."""


def keeping(arguments: list[exp.Expr], result: exp.Expr) -> exp.Expr:
    """The result, made NULL by a NULL in any argument that it leaves out.

    This keeps the argument's parameters and errors in the statement, and its columns checked.
    """
    inside = {id(node) for node in result.walk()}
    left_out = [is_null(node) for node in arguments if id(node) not in inside and not _is_constant(node)]
    if not left_out:
        return result
    return when(reduce(lambda left, right: exp.Or(this=left, expression=right), left_out), None, result)


def _is_constant(node: exp.Expr) -> bool:
    return isinstance(node.this if isinstance(node, exp.Cast) else node, exp.Literal | exp.Boolean)
