"""From a new connection to a client that has logged in: encryption, the protocol's version, and the password."""

import re
from dataclasses import dataclass, field

from rtd.access import NOTHING
from rtd.pgwire import messages
from rtd.pgwire.connection import Connection
from rtd.pgwire.errors import PROTOCOL_VIOLATION, SYNTAX_ERROR, FatalError
from rtd.pgwire.host import Host
from rtd.pgwire.messages import CancelRequest, EncryptionRequest, Startup
from rtd.pgwire.settings import Settings

_ARGUMENT = re.compile(r"(?:\\.|\S)+", re.DOTALL)


@dataclass(frozen=True)
class Login:
    user: str
    database: str
    token: str = field(repr=False)
    settings: Settings


async def log_in(connection: Connection, host: Host) -> Login | CancelRequest:
    """Any error ends the connection. The caller bounds the time."""
    packet = await _negotiate_encryption(connection, host)
    if isinstance(packet, CancelRequest):  # It holds no token, and most clients send it in the clear.
        return packet
    if host.tls and not connection.is_encrypted:
        raise FatalError("this daemon takes only encrypted connections; connect with sslmode=require", "28000")
    parameters = packet.parameters
    extensions = [name for name in parameters if name.startswith("_pq_.")]
    if packet.minor_version or extensions:
        connection.send(messages.negotiate_version(extensions))
    if not (user := parameters.pop("user", "")):
        raise FatalError("no user name in the startup packet; any name will do", "28000")
    database = parameters.pop("database", "") or user
    token = await _ask_for_token(connection, host) if host.tokens().are_needed else ""
    if parameters.pop("replication", "off").lower() not in ("off", "false", "no", "0"):
        raise FatalError("replication connections are not supported", "0A000")
    given = _options(parameters.pop("options", ""))
    given |= {name: value for name, value in parameters.items() if name not in extensions}
    return Login(user, database, token, Settings(user, given, host.limits))


async def _negotiate_encryption(connection: Connection, host: Host) -> Startup | CancelRequest:
    asked: list[EncryptionRequest] = []
    while True:
        packet = messages.read_startup(await connection.receive_startup(host.limits.startup_bytes))
        if not isinstance(packet, EncryptionRequest):
            return packet
        if packet in asked or connection.is_encrypted:
            raise FatalError("encryption has been negotiated already", PROTOCOL_VIOLATION)
        asked.append(packet)
        if packet.is_tls and host.tls:
            await connection.start_tls(host.tls)
        else:
            connection.send(b"N")
            await connection.flush()


async def _ask_for_token(connection: Connection, host: Host) -> str:
    # The daemon keeps only digests of its tokens, so the password must come as it is.
    connection.send(messages.ASK_FOR_PASSWORD)
    await connection.flush()
    kind, body, refusal = await connection.receive(host.limits.startup_bytes)
    if kind != "p" or refusal:
        raise FatalError("expected a password", PROTOCOL_VIOLATION)
    token = messages.read_text(body)
    if host.tokens().grant_of(token) == NOTHING:
        raise FatalError("password authentication failed: the password must be one of the daemon's tokens", "28P01")
    return token


def _options(text: str) -> dict[str, str]:
    """The settings in `-c name=value --name=value`, where a backslash keeps a space from ending an argument."""
    arguments = (re.sub(r"(?s)\\(.)", r"\1", argument) for argument in _ARGUMENT.findall(text))
    settings = {}
    for argument in arguments:
        name, equals, value = (next(arguments, "") if argument == "-c" else argument[2:]).partition("=")
        if not argument.startswith(("-c", "--")) or not equals:
            raise FatalError("write each of the connection's options like -c name=value", SYNTAX_ERROR)
        settings[name.replace("-", "_")] = value
    return settings
