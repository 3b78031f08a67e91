"""The 22 queries of TPC-H, at a small scale, must give PostgreSQL's answers."""

import io

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from benchmarks.tpch import _KEYS, _generate, _queries

pytestmark = pytest.mark.sql

TYPES = {pa.int32(): "int", pa.int64(): "bigint", pa.date32(): "date", pa.decimal128(15, 2): "numeric(15, 2)"}


def load(connection, name, rows):
    columns = ", ".join(f"{field.name} {TYPES.get(field.type, 'text')}" for field in rows.schema)
    connection.execute(f"create table {name} ({columns}, primary key ({', '.join(_KEYS[name])}))")
    plain = pa.schema((field.name, field.type if field.type in TYPES else pa.string()) for field in rows.schema)
    text = io.BytesIO()
    pyarrow.csv.write_csv(rows.cast(plain), text)
    with connection.cursor().copy(f"copy {name} from stdin (format csv, header)") as copy:
        copy.write(text.getvalue())


def test_tpch_is_answered_as_by_postgres(ours, theirs, tmp_path):
    _generate(tmp_path, 0.01)
    for name in _KEYS:
        for peer in (ours, theirs):
            load(peer.connection, name, pq.read_table(tmp_path / f"{name}.parquet"))
    theirs.connection.execute("create index on lineitem (l_partkey); create index on orders (o_custkey); analyze")
    for number, query in enumerate(_queries(), start=1):
        text = query.replace("ORDER BY", "order by")
        found = ours.ask(text)
        assert found.state is None, (number, ours.complaint)
        assert found == theirs.ask(text), number
