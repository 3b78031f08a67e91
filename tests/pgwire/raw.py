"""A client that sends exactly the messages that a test asks for, and shares no code with the server."""

import socket
import struct
from contextlib import contextmanager
from urllib.parse import urlsplit

from rtd.access import Tokens
from rtd.pgwire.host import Host, Limits
from rtd.pgwire.server import serve_postgres
from rtd.sql import open_sql

SSL_REQUEST = struct.pack("!ii", 8, 80877103)
GSS_REQUEST = struct.pack("!ii", 8, 80877104)
# It would run for hours.
ENDLESS = "select sum(a.n * b.n) from generate_series(1, 1000000) a(n), generate_series(1, 1000000) b(n)"


def message(kind, body=b""):
    return kind.encode() + struct.pack("!i", len(body) + 4) + body


def text(value):
    return value.encode() + b"\0"


def numbers(code, values):
    return struct.pack(f"!H{len(values)}{code}", len(values), *values)


def startup(version=(3, 0), **parameters):
    pairs = b"".join(text(name) + text(value) for name, value in ({"user": "rtd"} | parameters).items())
    return message("", struct.pack("!hh", *version) + pairs + b"\0")


def query(sql):
    return message("Q", text(sql))


def parse(sql, name="", oids=()):
    return message("P", text(name) + text(sql) + numbers("I", oids))


def bind(*values, portal="", name="", formats=(), results=()):
    cells = b"".join(struct.pack("!i", -1 if value is None else len(value)) + (value or b"") for value in values)
    head = text(portal) + text(name) + numbers("h", formats) + struct.pack("!H", len(values))
    return message("B", head + cells + numbers("h", results))


def describe(kind, name=""):
    return message("D", kind.encode() + text(name))


def execute(portal="", rows=0):
    return message("E", text(portal) + struct.pack("!i", rows))


def close(kind, name=""):
    return message("C", kind.encode() + text(name))


def run(sql):
    """One statement of a pipeline."""
    return parse(sql) + bind() + execute()


SYNC = message("S")
FLUSH = message("H")
COPY_DONE = message("c")


class Client:
    """Replies are given in short, as in `T n`, `D 1`, `C SELECT 1`, `E 42601` and `Z I`."""

    def __init__(self, connected):
        self.socket = connected
        self.socket.settimeout(60)
        self.error = {}
        """The fields of the last error."""
        self.key = None
        self._unread = bytearray()

    @classmethod
    def reach(cls, url):
        address = urlsplit(url)
        return cls(socket.create_connection((address.hostname, address.port)))

    @classmethod
    def log_in(cls, url, **parameters):
        client = cls.reach(url)
        assert client.ask(startup(**parameters))[-1] == "Z I", client.error
        return client

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, *messages):
        self.socket.sendall(b"".join(messages))

    def ask(self, *messages, until="Z"):
        """The replies up to one of the kinds in `until`, or up to the end of the connection."""
        self.send(*messages)
        replies = []
        while (reply := self.receive()) is not None:
            replies.append(reply)
            if reply[0] in until:
                break
        return replies

    def sql(self, sql):
        return self.ask(query(sql))

    def cancel(self, key=None):
        with socket.create_connection(self.socket.getpeername(), timeout=60) as other:
            other.sendall(struct.pack("!ii", 16, 80877102) + (key or self.key))
            assert other.recv(1) == b""

    def receive(self):
        if not (head := self._read(5)):
            return None
        kind, body = chr(head[0]), self._read(int.from_bytes(head[1:]) - 4)
        return f"{kind} {self._summarize(kind, body)}".rstrip(" ")

    def _read(self, size):
        while len(self._unread) < size:
            try:
                data = self.socket.recv(1 << 16)
            except ConnectionResetError:
                return b""
            if not data:
                assert not self._unread, "the connection ended within a message"
                return b""
            self._unread += data
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def _summarize(self, kind, body):
        match kind:
            case "E" | "N":
                fields = {field[:1]: field[1:] for field in body.decode().split("\0") if field}
                self.error = fields if kind == "E" else self.error
                return fields["C"]
            case "C" | "S" | "Z":
                return body.decode().removesuffix("\0").replace("\0", "=")
            case "T":
                return ",".join(_column_names(body[2:]))
            case "D":
                return ",".join(_cells(body[2:]))
            case "t":
                return ",".join(str(oid) for (oid,) in struct.iter_unpack("!I", body[2:]))
            case "d":
                return body.decode(errors="replace")
            case "K":
                self.key = body
            case "R" | "v":
                return body.hex()
        return ""


def _column_names(body):
    """A binary column is marked with a star."""
    while body:
        name, _, body = body.partition(b"\0")
        yield name.decode() + "*" * body[17]
        body = body[18:]


def _cells(body):
    while body:
        size = int.from_bytes(body[:4], signed=True)
        cell, body = body[4 : 4 + max(size, 0)], body[4 + max(size, 0) :]
        yield "NULL" if size < 0 else f"0x{cell.hex()}" if b"\0" in cell else cell.decode(errors="replace")


@contextmanager
def limited(server, client_timeout_s=30, **limits):
    """Another listener over a running server's tables, with limits that a test can reach. Gives its URL and host."""
    enter = server.portal.wrap_async_context_manager
    tokens = Tokens(None)
    with socket.create_server(("127.0.0.1", 0)) as listener, enter(open_sql(server.engine)) as sql:
        host = Host(sql, lambda: tokens, None, client_timeout_s, str, limits=Limits(**limits))
        url = f"postgresql://rtd@127.0.0.1:{listener.getsockname()[1]}/rtd"
        with enter(serve_postgres(listener, host)):
            yield url, host
