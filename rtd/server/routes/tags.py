"""Routes for tags, which name a snapshot and keep its files."""

from pydantic import Field, create_model
from starlette.responses import Response

from rtd.server.bodies import read_parameters
from rtd.server.replies import json_reply
from rtd.server.request import Request
from rtd.server.routes.schemas import Tag
from rtd.server.routing import AsOf, Needs, Parameters, RouteList

route = RouteList()
Untagged = create_model("Untagged", name=str, deleted=bool)


class Tagging(Parameters):
    as_of: AsOf | None = Field(None, description="A snapshot's id, a tag or an ISO time. The default is now.")
    retain: str | None = Field(None, description="Remove the tag after this long, as in `7d`.")


class Tagged(Tag):
    created: bool


@route("GET", "/v1/tables/{table}/tags", Needs.READ_TABLE, gives=create_model("Tags", tags=list[Tag]))
async def list_tags(request: Request) -> Response:
    """List the tags."""
    table = await request.table()
    return json_reply({"tags": await table.tags.list()})


@route("PUT", "/v1/tables/{table}/tags/{tag}", Needs.ADMIN_TABLE, takes=Tagging, gives=Tagged, needs_body=False)
async def create_tag(request: Request) -> Response:
    """Tag every acknowledged row, or an earlier snapshot. Repeating this is harmless, and never moves the tag."""
    asked = await read_parameters(request, Tagging, needs_body=False)
    table = await request.table()
    return json_reply(await table.tags.create(request.names["tag"], asked.as_of, asked.retain))


@route("DELETE", "/v1/tables/{table}/tags/{tag}", Needs.ADMIN_TABLE, gives=Untagged)
async def delete_tag(request: Request) -> Response:
    """Delete a tag. Repeating this is harmless."""
    table = await request.table()
    return json_reply(await table.tags.delete(request.names["tag"]))
