"""A stub of a schema registry on loopback, and Avro records as Confluent's serializers and converter write them."""

import io
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fastavro


class Registry:
    """Serves the three routes by which a consumer finds a schema. `prefix` is the path under which it does."""

    def __init__(self, prefix="", tls=None):
        self.authorization = None
        """The header that each request must have."""
        self.fault = None
        """A status and a body to answer everything with. A status of 0 drops the connection."""
        self.requests = []
        self._prefix = prefix
        self._documents = {}
        self._ids = 0
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, body = registry._answer(unquote(urlsplit(self.path).path), self.headers["Authorization"])
                if status:
                    data = body if isinstance(body, bytes) else json.dumps(body).encode()
                    self.send_response(status)
                    self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
                    self.send_header("Content-Length", str(len(data)))
                    self.end_headers()
                    self.wfile.write(data)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}{prefix}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))

    def add(self, schema, *, subject=None, refers=(), **more):
        """Register a schema as the first version of its subject. `refers` has the writers of those that it uses."""
        self._ids += 1
        writer = Writer(self._ids, subject or f"subject-{self._ids}", schema, refers)
        document = {"schema": schema if isinstance(schema, str) else json.dumps(schema), **more}
        if refers:
            document["references"] = [{"name": to.subject, "subject": to.subject, "version": 1} for to in refers]
        self._documents[f"/schemas/ids/{writer.id}"] = self._documents[f"/schemas/guids/{writer.guid}"] = document
        version = {"subject": writer.subject, "version": 1, "id": writer.id}
        self._documents[f"/subjects/{writer.subject}/versions/1"] = document | version
        return writer

    def _answer(self, path, authorization):
        self.requests.append(path)
        if self.fault:
            return self.fault
        if authorization != self.authorization:
            # A careless proxy repeats what it was sent.
            return 401, {"error_code": 401, "message": f"Unauthorized: {authorization}"}
        route = path.removeprefix(self._prefix)
        if not path.startswith(self._prefix) or not route.startswith(("/schemas/", "/subjects/")):
            return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        if route in self._documents:
            return 200, self._documents[route]
        return 404, {"error_code": 40403 if route.startswith("/schemas/") else 40401, "message": "Not found"}

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()


class Writer:
    """Writes data of one registered schema. A call gives a datum's bytes with the frame in front."""

    def __init__(self, id, subject, schema, refers=()):
        self.id, self.subject, self.guid = id, subject, uuid.UUID(int=id << 64 | 0xABC)
        self._schema, self._refers, self._parsed = schema, refers, None

    def __call__(self, datum):
        return b"\0" + self.id.to_bytes(4) + self.bare(datum)

    def bare(self, datum):
        self._parsed = self._parsed or self._parse({})
        stream = io.BytesIO()
        fastavro.schemaless_writer(stream, self._parsed, datum)
        return stream.getvalue()

    def _parse(self, named):
        for other in self._refers:
            if other.subject not in named:
                other._parse(named)
        return fastavro.parse_schema(self._schema, named)


def record(name, /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


_AVRO_TYPES = {"int8": "int", "int16": "int", "int32": "int", "int64": "long"}
_LOGICAL_TYPES = {"Date": "date", "Time": "time-millis", "Timestamp": "timestamp-millis", "Decimal": "decimal"}


def converted(connect, seen=None):
    """A Kafka Connect schema as `AvroConverter` registers it. A struct whose name has been `seen` is only named."""
    seen = set() if seen is None else seen
    kind, name = connect["type"], connect.get("name")
    avro = {"type": _AVRO_TYPES.get(kind, kind)}
    if kind == "struct" and name in seen:
        return ["null", name] if connect.get("optional") else name
    if kind == "struct":
        full_name = name or f"io.confluent.connect.avro.ConnectDefault{len(seen) + 1}"
        seen.add(full_name)
        namespace, _, short = full_name.rpartition(".")
        fields = [_field(field["field"], field, seen) for field in connect["fields"]]
        avro = {"type": "record", "name": short, "namespace": namespace, "fields": fields}
    elif kind == "array":
        avro["items"] = converted(connect["items"], seen)
    elif kind == "map" and connect["keys"]["type"] == "string" and not connect["keys"].get("optional"):
        avro["values"] = converted(connect["values"], seen)
    elif kind == "map":
        fields = [_field("key", connect["keys"], seen), _field("value", connect["values"], seen)]
        entry = {"type": "record", "name": "MapEntry", "namespace": "io.confluent.connect.avro", "fields": fields}
        if name:
            entry |= {"name": name, "connect.internal.type": "MapEntry"}
        avro = {"type": "array", "items": entry}
    avro |= {f"connect.{key}": connect[key] for key in ("name", "version", "parameters", "default") if key in connect}
    if kind in ("int8", "int16"):
        avro["connect.type"] = kind
    if logical := _LOGICAL_TYPES.get((name or "").removeprefix("org.apache.kafka.connect.data.")):
        avro["logicalType"] = logical
    if logical == "decimal":
        parameters = connect["parameters"]
        avro |= {"scale": int(parameters["scale"]), "precision": int(parameters.get("connect.decimal.precision", 64))}
    avro = avro if len(avro) > 1 else avro["type"]
    if not connect.get("optional"):
        return avro
    return [avro, "null"] if "default" in connect else ["null", avro]


def _field(name, connect, seen):
    has_default = "default" in connect or connect.get("optional")
    return {"name": name, "type": converted(connect, seen)} | (
        {"default": connect.get("default")} if has_default else {}
    )
