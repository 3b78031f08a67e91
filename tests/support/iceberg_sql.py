"""A program that keeps DuckDB or ClickHouse running for `iceberg_readers`. It imports nothing of this repository.

Each line of its input is a statement, as a JSON string. Each reply is a line with a size, and then that many bytes of
an Arrow stream, or else a line with an error's text as a JSON string. It ends with its input.
"""

import json
import os
import sys

import pyarrow as pa


def open_duckdb():
    import duckdb
    from duckdb_extensions import import_extension

    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "extension_directory": f"{sys.prefix}/extensions", "threads": 1}
    )
    for name in ("avro", "httpfs", "iceberg"):
        import_extension(name, con=connection)  # This copies a file of the installed package.
        connection.load_extension(name)
    connection.execute("SET TimeZone = 'UTC'")

    def run(statement):
        rows = connection.execute(statement).to_arrow_table()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)
        return sink.getvalue().to_pybytes()

    return run


def open_clickhouse():
    import chdb

    connection = chdb.connect(":memory:")
    connection.query("SET output_format_arrow_string_as_string = 0, max_threads = 1, session_timezone = 'UTC'")
    return lambda statement: connection.query(statement, "ArrowStream").bytes()


def main():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever an engine prints must not pass for a reply.
    run = {"duckdb": open_duckdb, "clickhouse": open_clickhouse}[sys.argv[1]]()
    for line in sys.stdin:
        try:
            data = run(json.loads(line))
            replies.write(b"%d\n" % len(data) + data)
        except Exception as error:
            replies.write(json.dumps(str(error)).encode() + b"\n")
        replies.flush()


if __name__ == "__main__":
    main()
