"""Iceberg's REST catalog, for reading. Each database is a namespace, which holds its tables that have the option.

Iceberg's own OpenAPI file describes these routes, so /openapi.json leaves them out.
"""

import base64
import hashlib
from collections.abc import Callable, Sequence
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

import msgspec
from pydantic import ConfigDict, Field
from starlette.responses import Response

from rtd.codecs.media import JSON
from rtd.errors import ForbiddenError, InvalidInputError, NotFoundError, UnsupportedError
from rtd.iceberg.head import MetadataFile
from rtd.server.bodies import Body, read_document
from rtd.server.iceberg_errors import ICEBERG_ROOT, IcebergError
from rtd.server.replies import json_reply
from rtd.server.request import Request
from rtd.server.routing import Count, Needs, Parameters, RouteList
from rtd.sql.listing import ListedTable, databases_of, list_tables
from rtd.units import KIB

route = RouteList()
refused = RouteList()

_V1 = f"{ICEBERG_ROOT}/v1"
_NAMESPACES = f"{_V1}/namespaces"
_NAMESPACE = _NAMESPACES + "/{namespace}"
_TABLE = _NAMESPACE + "/tables/{table}"
_VIEW = _NAMESPACE + "/views/{view}"
_NO_PLANS = "this catalog plans no scans; have the client plan them"
_FORM_BYTES_MAX = 16 * KIB
_TOKEN_LIFETIME_S = 365 * 86400
"""A token lasts until it leaves the tokens file, but some clients insist on a lifetime."""


class CatalogQuery(Parameters):
    """Unknown parameters are let through, since the protocol grows by optional ones that a server may ignore."""

    model_config = ConfigDict(extra="ignore")


class PageQuery(CatalogQuery):
    page_token: str | None = Field(None, alias="pageToken")
    page_size: Annotated[Count, Field(ge=1)] | None = Field(None, alias="pageSize")


class NamespacesQuery(PageQuery):
    parent: str = ""


class LoadQuery(CatalogQuery):
    snapshots: Literal["all", "refs"] = "all"


@route("GET", f"{_V1}/config", Needs.READ_ANY)
async def iceberg_config(request: Request, query: CatalogQuery) -> Response:
    """Name the routes that are served.

    Nothing is said of storage, here or with a table. The daemon's endpoint may be one that only the daemon can reach,
    and it would take the place of what a client has in its environment.
    """
    # The report of metrics is left out, so that clients which go by this list do not send what nobody reads.
    reads = (one for one in route.declared if one.path.startswith(_NAMESPACES) and one.method != "POST")
    endpoints = [f"{one.method} /v1/{{prefix}}{one.path.removeprefix(_V1)}" for one in reads]
    return json_reply({"defaults": {}, "overrides": {}, "endpoints": endpoints})


# Namespaces.


@route("GET", _NAMESPACES, Needs.READ_ANY)
async def iceberg_list_namespaces(request: Request, query: NamespacesQuery) -> Response:
    """List the databases. None of them holds further namespaces."""
    if query.parent:
        await _tables_in(request, query.parent)
    names = [] if query.parent else databases_of(await _readable_tables(request))
    return _page("namespaces", names, query, lambda name: [name])


@route("GET", _NAMESPACE, Needs.READ_ANY)
async def iceberg_load_namespace(request: Request, query: CatalogQuery) -> Response:
    namespace = request.names["namespace"]
    await _tables_in(request, namespace)
    # The protocol also allows null for no properties, which not every client takes.
    return json_reply({"namespace": [namespace], "properties": {}})


@route("HEAD", _NAMESPACE, Needs.READ_ANY)
async def iceberg_namespace_exists(request: Request, query: CatalogQuery) -> Response:
    await _tables_in(request, request.names["namespace"])
    return Response(status_code=204)


async def _readable_tables(request: Request) -> Sequence[ListedTable]:
    return await list_tables(request.service.engine, request.grant, with_schemas=False)


async def _tables_in(request: Request, namespace: str) -> list[ListedTable]:
    """The readable tables of a namespace, with the option or without. It raises if there is no such namespace."""
    tables = [table for table in await _readable_tables(request) if table.database == namespace]
    if namespace not in databases_of(tables):
        raise IcebergError(404, "NoSuchNamespaceException", f"there is no namespace {namespace!r}")
    return tables


def _page(key: str, names: Sequence[str], query: PageQuery, entry: Callable[[str], object]) -> Response:
    """A page of sorted names. Its token is its last name, so that others which come and go shift nothing."""
    try:
        last = bytes.fromhex(query.page_token or "").decode()
    except ValueError:
        raise InvalidInputError("the parameter pageToken must be empty, or a reply's next-page-token") from None
    rest = [name for name in names if name > last]
    # The protocol gives everything to a client that sends no token, even if it sends a size.
    page = rest if query.page_token is None else rest[: query.page_size]
    next_token = page[-1].encode().hex() if len(page) < len(rest) else None
    return json_reply({key: list(map(entry, page)), "next-page-token": next_token})


# Tables.


@route("GET", f"{_NAMESPACE}/tables", Needs.READ_ANY)
async def iceberg_list_tables(request: Request, query: PageQuery) -> Response:
    """List the tables that have the option. This opens none of them."""
    namespace = request.names["namespace"]
    tables = await _tables_in(request, namespace)
    schemas = await request.service.engine.directory.schemas([table.full_name for table in tables])
    names = [table.name for table in tables if (schema := schemas.get(table.full_name)) and schema.options.iceberg]
    return _page("identifiers", names, query, lambda name: {"namespace": [namespace], "name": name})


@route("GET", _TABLE, Needs.READ_TABLE)
async def iceberg_load_table(request: Request, query: LoadQuery) -> Response:
    """Send the table's current metadata, unless the client has it already."""
    shown = await _shown(request)

    def encode() -> tuple[bytes, str]:
        metadata = msgspec.Raw(shown.text if query.snapshots == "all" else _with_referenced_snapshots(shown))
        body = msgspec.json.encode({"metadata-location": shown.url, "metadata": metadata, "config": {}})
        return body, f'"{hashlib.sha256(body).hexdigest()[:32]}-{query.snapshots}"'

    body, etag = await request.service.engine.runtime.compute(encode, len(shown.text))
    known = {tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")}
    if known & {etag, "*"}:
        return Response(status_code=304, headers={"etag": etag})
    return Response(body, headers={"etag": etag}, media_type=JSON)


@route("HEAD", _TABLE, Needs.READ_TABLE)
async def iceberg_table_exists(request: Request, query: CatalogQuery) -> Response:
    await _shown(request)
    return Response(status_code=204)


@route("POST", f"{_TABLE}/metrics", Needs.READ_TABLE)
async def iceberg_report_metrics(request: Request, query: CatalogQuery) -> Response:
    """Take the report that older clients send after each scan. It is not kept."""
    await _shown(request)
    await read_document(request)
    return Response(status_code=204)


async def _shown(request: Request) -> MetadataFile:
    try:
        table = await request.table()
    except UnsupportedError as error:
        raise NotFoundError(f"table {request.table_name} is no Iceberg table: {error}") from None
    return await table.iceberg()


def _with_referenced_snapshots(shown: MetadataFile) -> bytes:
    """The log of snapshots stays whole, because Java later fetches only the snapshots that are left out here."""
    metadata = shown.metadata
    referenced = {metadata.current_snapshot_id, *metadata.tags.values()}
    snapshots = tuple(snapshot for snapshot in metadata.snapshots if snapshot.snapshot_id in referenced)
    return msgspec.structs.replace(metadata, snapshots=snapshots).encode()


# Views. There are none, but engines look for one whenever they list or resolve names.


@route("GET", f"{_NAMESPACE}/views", Needs.READ_ANY)
async def iceberg_list_views(request: Request, query: PageQuery) -> Response:
    await _tables_in(request, request.names["namespace"])
    return _page("identifiers", [], query, str)


@route("GET", _VIEW, Needs.READ_ANY)
@route("HEAD", _VIEW, Needs.READ_ANY)
async def iceberg_load_view(request: Request, query: CatalogQuery) -> Response:
    raise IcebergError(404, "NoSuchViewException", "this catalog has no views")


# Tokens.


@route("POST", f"{_V1}/oauth/tokens", Needs.NOTHING)
async def iceberg_token(request: Request, query: CatalogQuery) -> Response:
    """Serve the clients that log in only by OAuth. Their secret is a token of rtd's, and they get it back."""
    async with Body(request, _FORM_BYTES_MAX) as body:
        form = dict(parse_qsl(body.data.decode("latin-1")))
    if form.get("grant_type") != "client_credentials":
        return _oauth_error(400, "unsupported_grant_type", "send a form with grant_type=client_credentials")
    token = form.get("client_secret") or _basic_password(request)
    if not request.service.access.tokens.grant_of(token).rules:
        return _oauth_error(401, "invalid_client", "the client's secret must be one of the daemon's tokens")
    granted = {
        "access_token": token or "open",
        "token_type": "bearer",
        "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "expires_in": _TOKEN_LIFETIME_S,
    }
    return json_reply(granted, headers={"cache-control": "no-store"})


def _basic_password(request: Request) -> str:
    """It is empty if the request has no such header, or one that cannot be read."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    try:
        pair = base64.b64decode(encoded).decode() if scheme.lower() == "basic" else ""
    except ValueError:
        return ""
    return unquote(pair.partition(":")[2])


def _oauth_error(status: int, code: str, description: str) -> Response:
    """This route has OAuth's form of an error, and not the catalog's."""
    headers = {"www-authenticate": 'Basic realm="rtd"'} if status == 401 else None
    return json_reply({"error": code, "error_description": description}, status, headers)


# The rest of the protocol. No refusal depends on whether a table or a namespace exists.


@refused("POST", _NAMESPACES, Needs.READ_ANY)
@refused("DELETE", _NAMESPACE, Needs.READ_ANY)
@refused("POST", f"{_NAMESPACE}/properties", Needs.READ_ANY)
@refused("POST", f"{_NAMESPACE}/tables", Needs.READ_ANY)
@refused("POST", f"{_NAMESPACE}/register", Needs.READ_ANY)
@refused("POST", _TABLE, Needs.READ_TABLE)
@refused("DELETE", _TABLE, Needs.READ_TABLE)
@refused("POST", f"{_TABLE}/unregister", Needs.READ_TABLE)
@refused("POST", f"{_V1}/tables/rename", Needs.READ_ANY)
@refused("POST", f"{_V1}/transactions/commit", Needs.READ_ANY)
@refused("POST", f"{_NAMESPACE}/views", Needs.READ_ANY)
@refused("POST", f"{_NAMESPACE}/register-view", Needs.READ_ANY)
@refused("POST", _VIEW, Needs.READ_ANY)
@refused("DELETE", _VIEW, Needs.READ_ANY)
@refused("POST", f"{_V1}/views/rename", Needs.READ_ANY)
async def iceberg_write(request: Request, query: CatalogQuery) -> Response:
    """The protocol allows 403 on every write, and after it a client knows that nothing was committed."""
    raise ForbiddenError("this catalog is read-only; create, change and write tables through rtd's own API or SQL")


@refused("GET", f"{_TABLE}/credentials", Needs.READ_TABLE)
@refused("POST", f"{_TABLE}/sign", Needs.READ_TABLE)
async def iceberg_delegate_access(request: Request, query: CatalogQuery) -> Response:
    raise ForbiddenError("this catalog gives no access to storage; give the client credentials of its own")


@refused("POST", f"{_TABLE}/plan", Needs.READ_TABLE)
async def iceberg_plan_scan(request: Request, query: CatalogQuery) -> Response:
    """Of the routes that are refused, the protocol allows 406 only on this one."""
    raise IcebergError(406, "UnsupportedOperationException", _NO_PLANS)


@refused("GET", f"{_TABLE}/plan/{{plan}}", Needs.READ_TABLE)
@refused("DELETE", f"{_TABLE}/plan/{{plan}}", Needs.READ_TABLE)
@refused("POST", f"{_TABLE}/tasks", Needs.READ_TABLE)
async def iceberg_follow_plan(request: Request, query: CatalogQuery) -> Response:
    raise ForbiddenError(_NO_PLANS)


@refused("GET", f"{_NAMESPACE}/functions", Needs.READ_ANY)
@refused("GET", f"{_NAMESPACE}/functions/{{function}}", Needs.READ_ANY)
async def iceberg_functions(request: Request, query: CatalogQuery) -> Response:
    raise ForbiddenError("this catalog serves no functions")
