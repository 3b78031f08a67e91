"""PostgreSQL as the judge of values, and rtd's side in the same terms."""

import struct

import psycopg
import pyarrow as pa

from rtd.format.types import parse_field
from rtd.pgwire.types import column_of, table_column
from rtd.pgwire.values import CopyDecoder, CopyEncoder, CopyOptions, encode_rows
from rtd.sql.statement import StatementError


class Oracle:
    """Its one table is `t`, which gives its rows in the order of their arrival."""

    def __init__(self, connection):
        self.connection = connection

    def set_zone(self, zone):
        self.connection.execute("SELECT set_config('TimeZone', %s, false)", [zone])

    def create(self, columns):
        spelled = []
        for column in columns:
            query = "SELECT format_type(%s::oid, %s::int)"
            (name,) = self.connection.execute(query, [column.type.oid, column.modifier]).fetchone()
            spelled.append(f'"{column.name}" {name}')
        self.connection.execute(f"DISCARD TEMP; CREATE TEMP TABLE t (arrival serial, {', '.join(spelled)})")
        self._names = ", ".join(f'"{column.name}"' for column in columns)
        self._query = f"SELECT {self._names} FROM t ORDER BY arrival"

    def load(self, data, options):
        self.connection.execute("DELETE FROM t")
        with self.connection.cursor().copy(f"COPY t ({self._names}) FROM STDIN {_spelled(options)}") as copy:
            copy.write(data)

    def dump(self, options):
        """The payload of each CopyData message."""
        with self.connection.cursor().copy(f"COPY ({self._query}) TO STDOUT {_spelled(options)}") as copy:
            return [bytes(data) for data in copy]

    def rows(self, binary):
        result = self.connection.cursor(binary=binary).execute(self._query, prepare=False).pgresult
        return [[result.get_value(row, field) for field in range(result.nfields)] for row in range(result.ntuples)]

    def echo(self, data, kind, binary, binary_result=True):
        """A parameter, as it comes back."""
        result = self.connection.pgconn.exec_params(b"SELECT $1", [data], [kind.oid], [binary], binary_result)
        if result.status != psycopg.pq.ExecStatus.TUPLES_OK:
            raise psycopg.errors.error_from_result(result)
        return result.get_value(0, 0)


def _spelled(options):
    def spell(value):
        if isinstance(value, list):
            return f"({', '.join(value)})"
        return value if value == "*" else "'" + value.replace("'", "''") + "'"

    return f"({', '.join(f'{name} {spell(value)}' for name, value in options.items())})" if options else ""


def outcome(attempt, *arguments):
    """The result, or the SQLSTATE of the refusal."""
    try:
        return attempt(*arguments)
    except (psycopg.DatabaseError, StatementError) as error:
        return error.sqlstate


def assert_same(ours, theirs):
    """Rows are compared one by one, since pytest takes minutes to show how two long lists differ."""
    for our_row, their_row in zip(ours, theirs, strict=True):
        assert [pair for pair in zip(our_row, their_row, strict=True) if pair[0] != pair[1]] == []


def payloads(messages, tag):
    found = []
    position = 0
    while position < len(messages):
        assert messages[position : position + 1] == tag
        end = position + 1 + int.from_bytes(messages[position + 1 : position + 5])
        found.append(messages[position + 5 : end])
        position = end
    assert position == len(messages)
    return found


def fields_of(payload):
    fields = []
    position = 2
    for _ in range(int.from_bytes(payload[:2])):
        (size,) = struct.unpack_from("!i", payload, position)
        position += 4
        fields.append(None if size < 0 else payload[position : position + size])
        position += max(size, 0)
    assert position == len(payload)
    return fields


def columns_of(rows):
    return [column_of(field) for field in rows.schema]


def sent(rows, binary, zone="UTC", columns=None):
    """The fields of each DataRow."""
    messages = encode_rows(rows, columns or columns_of(rows), [binary] * rows.num_columns, zone)
    return [fields_of(payload) for payload in payloads(messages, b"D")]


def copied(rows, options, zone="UTC", columns=None):
    """The payloads of a COPY TO, whose rows come in two batches after an empty one."""
    encoder = CopyEncoder(columns or columns_of(rows), CopyOptions.of(options), zone)
    messages = [encoder.start(), *map(encoder.encode, (rows[:0], rows[:3], rows[3:])), encoder.finish()]
    return payloads(b"".join(messages), b"d")


class Target:
    """A table of rtd's, whose columns `a`, `b` and so on have these types."""

    def __init__(self, *types):
        fields = [parse_field({"name": chr(ord("a") + index), "type": kind}) for index, kind in enumerate(types)]
        self.schema = pa.schema([field.arrow.with_metadata({"paimon": str(field.type)}) for field in fields])
        self.columns = [table_column(field) for field in fields]

    def decoder(self, options, zone="UTC", row_bytes_max=2**20):
        return CopyDecoder(self.schema, CopyOptions.of(options), zone, row_bytes_max)

    def load(self, pieces, options, zone="UTC", row_bytes_max=2**20):
        decoder = self.decoder(options, zone, row_bytes_max)
        batches = [*map(decoder.feed, pieces), decoder.finish()]
        empty = pa.RecordBatch.from_pylist([], self.schema)
        rows = pa.concat_batches([empty, *(batch for batch in batches if batch is not None)])
        rows.validate(full=True)
        return rows
