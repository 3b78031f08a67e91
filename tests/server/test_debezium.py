import asyncio
import gzip
import itertools

import numpy as np
import pyarrow as pa
import pytest

import rtd
from tests.support.debezium import MEDIA_TYPE, UNAVAILABLE, b64, envelope, keyed, lines
from tests.support.tables import definition

_numbers = itertools.count()


class Target:
    def __init__(self, http, **columns):
        self.http, self.path = http, f"/v1/tables/events_{next(_numbers)}"
        http.put(self.path, json=definition({"id": "INT"} | columns, ["id"])).ok()

    def send(self, *events, **query):
        return self.http.post(f"{self.path}/rows", body=lines(*events), headers={"content-type": MEDIA_TYPE}, **query)

    @property
    def rows(self):
        return sorted(tuple(row.values()) for row in self.http.get(f"{self.path}/rows").rows)


@pytest.mark.parametrize(
    ("kind", "doc", "placeholder"),
    [
        ("STRING", "x" * 100_000, UNAVAILABLE),
        ("BYTES", b64(b"\xff" * 100_000), b64(UNAVAILABLE.encode())),
        ("ARRAY<STRING>", ["x" * 100] * 1000, [UNAVAILABLE]),
        ("ARRAY<BIGINT>", list(range(12_500)), list(UNAVAILABLE.encode())),
    ],
    ids=["text", "bytea", "texts", "integers"],
)
def test_a_toasted_value_is_kept_until_it_is_set_to_null(http, kind, doc, placeholder):
    table = Target(http, n="INT", doc=kind)
    table.send(envelope("c", {"id": 1, "n": 0, "doc": doc}), ack="committed").ok()
    table.send(envelope("u", {"id": 1, "n": 1, "doc": placeholder})).ok()
    assert table.rows == [(1, 1, doc)]
    table.send(envelope("u", {"id": 1, "n": 2, "doc": None}), envelope("u", {"id": 1, "n": 3, "doc": placeholder})).ok()
    assert table.rows == [(1, 3, None)]
    refused = table.send(envelope("c", {"id": 2}), b"", envelope("u", {"id": 3, "doc": placeholder})).error(400)
    assert refused.startswith("line 3: column 'doc' is left out as unchanged, but there is no earlier row with id=3")
    assert table.rows == [(1, 3, None)]


def test_every_form_of_delete_deletes(http):
    table = Target(http, note="STRING NOT NULL")
    table.send(*(envelope("r", {"id": n, "note": "old"}) for n in range(1, 5))).ok()
    table.send(keyed({"id": 1}, envelope("d", None, {"id": 1, "note": None})), keyed({"id": 1}, None)).ok()
    table.send(keyed({"id": 2}, None)).ok()
    table.send({"id": 3, "note": None, "__deleted": "true"}).ok()
    table.send(envelope("u", {"id": 4, "note": "new"})).ok()
    assert table.rows == [(4, "new")]


OLD, NEW = {"id": 1, "doc": None}, {"id": 2, "doc": UNAVAILABLE}
LEAVES, ARRIVES = envelope("d", None, OLD, lsn=7), envelope("c", NEW, lsn=7)


@pytest.mark.parametrize(
    "events", [[envelope("u", NEW, OLD)], [LEAVES, keyed({"id": 1}, None), ARRIVES], [ARRIVES, LEAVES]]
)
def test_a_toasted_value_follows_a_key_change(http, events):
    table = Target(http, doc="STRING NOT NULL")
    table.send({"id": 1, "doc": "long"}).ok()
    table.send(*events).ok()
    assert table.rows == [(2, "long")]


def test_a_key_change_is_not_filled_from_another_row_that_had_the_key(http):
    table = Target(http, doc="STRING")
    table.send({"id": 1, "doc": "long"}).ok()
    assert "no earlier row" in table.send(LEAVES, envelope("c", {"id": 1, "doc": "other"}, lsn=8), ARRIVES).error(400)


def test_a_retry_is_harmless_even_after_its_row_is_gone(http):
    table = Target(http, doc="STRING NOT NULL")
    table.send({"id": 1, "doc": "long"}).ok()
    request = envelope("u", {"id": 1, "doc": UNAVAILABLE}), envelope("d", None, {"id": 1})
    first = table.send(*request, producer="p", sequence=1).ok()
    assert table.send(*request, producer="p", sequence=1).ok() == first | {"duplicate": True}
    assert table.rows == []


def test_settings_are_parameters_of_this_media_type_alone(http):
    table, event = Target(http, price="DECIMAL(10, 2)"), {"id": 1, "price": "1234"}
    assert "line 1, column 'price'" in table.send(event).error(400)
    assert "no parameter 'decimal-mod'" in table.send(event, **{"decimal-mod": "string"}).error(400)
    assert "op does not apply" in table.send(event, op="delete").error(400)
    assert "decimal-mode needs" in http.post(f"{table.path}/rows", json=event, **{"decimal-mode": "string"}).error(400)
    headers = {"content-type": f"{MEDIA_TYPE}; charset=utf-8", "content-encoding": "gzip"}
    http.post(
        f"{table.path}/rows", body=gzip.compress(lines(event)), headers=headers, **{"decimal-mode": "string"}
    ).ok()
    assert table.rows == [(1, 1234)]


async def test_a_steady_flow_of_other_writes_does_not_keep_placeholders_out(server, http, orders):
    http.post(f"{orders}/rows", json={"id": 1, "note": "large"}).ok()

    def send_events():
        for n in range(10):
            body = lines({"id": 1, "note": UNAVAILABLE, "n": n})
            http.post(f"{orders}/rows", body=body, headers={"content-type": MEDIA_TYPE}).ok()

    async def keep_writing(rows):
        while not sending.done():
            await table.write(pa.table({"id": np.arange(2, rows)}))

    async with rtd.connect(server.url) as db:
        table = db.table(orders.rpartition("/")[2])
        sending = asyncio.ensure_future(asyncio.to_thread(send_events))
        # The last of them is too large for the stream, and takes the route.
        await asyncio.gather(sending, *map(keep_writing, [3] * 8 + [20_000]))
        assert await table.get(id=1) == {"id": 1, "note": "large", "n": 9}
