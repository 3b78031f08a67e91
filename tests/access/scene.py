"""A daemon with tables that a limited token may change, may only read, and may not know of."""

import re
from contextlib import contextmanager

from tests.support.daemon import running_server
from tests.support.http import Http

TOKENS = {name: f"{name}-0123456789abcdef" for name in ("root", "limited", "reader")}
LINES = f"""
admin {TOKENS["root"]}
admin {TOKENS["limited"]} mine.*
write {TOKENS["limited"]} shop.carts
read  {TOKENS["limited"]} shop.orders notes
read  {TOKENS["reader"]}  shop.orders
"""
HIDDEN = ("hush_db.hush", "shop.hush", "default.hush")
READABLE = ("default.notes", "mine.own", "shop.carts", "shop.orders")
# Every name, column, value and source that is hidden has this in it.
SECRET = re.compile("hush", re.IGNORECASE)
COLUMNS = [{"name": "id", "type": "BIGINT"}, {"name": "note", "type": "STRING"}]
DEFINITION = {"columns": COLUMNS, "primary_key": ["id"], "options": {"bucket": "1"}}


def write_tokens(folder, lines=LINES):
    path = folder / "tokens"
    path.write_text(lines)
    path.chmod(0o600)
    return path


@contextmanager
def scene(folder, **settings):
    with running_server(folder, tokens_file=write_tokens(folder), **settings) as server:
        root = caller(server, "root")
        for name in (*HIDDEN, *READABLE):
            extra = [{"name": "hush_pay", "type": "INT"}] if name in HIDDEN else []
            root.put(f"/v1/tables/{name}", json=DEFINITION | {"columns": COLUMNS + extra}).ok()
            root.post(f"/v1/tables/{name}/rows", json=[{"id": 1, "note": "hush" if extra else "open"}]).ok()
            root.put(f"/v1/tables/{name}/tags/kept").ok()
        yield server


def caller(server, token):
    return Http(server.url, token=TOKENS[token])


def missing(text):
    """The same text, about tables that do not exist."""
    return text.replace("hush", "none").replace("HUSH", "NONE").replace("Hush", "None")


def state_of_others(server):
    """All that the limited token must not change."""
    root = caller(server, "root")
    state = {"tables": [name for name in root.get("/v1/tables").ok()["tables"] if not name.startswith("mine.")]}
    for name in (*HIDDEN, "shop.orders", "default.notes"):
        path = f"/v1/tables/{name}"
        description = root.get(path).ok()
        figures = [description[key] for key in ("schema_id", "snapshot_id", "offset", "jobs", "problem")]
        state[name] = figures, root.get(f"{path}/rows").rows, root.get(f"{path}/tags").ok()
    return state
