import ipaddress
import ssl
import time
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rtd.errors import InvalidInputError
from tests.server.samples import ORDERS, wide_rows, write_arrow
from tests.support.daemon import Daemon, eventually, running_server
from tests.support.http import Http, read_reply


def issue_certificate(folder):
    """Write a new cert.pem and key.pem, and return a client context that trusts them alone."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=rtd test")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return ssl.create_default_context(cafile=folder / "cert.pem")


def test_tls_carries_rows_and_takes_a_renewed_certificate_on_reload(tmp_path):
    with Daemon(tmp_path, tls=issue_certificate(tmp_path), tls_cert="cert.pem", tls_key="key.pem") as daemon:
        daemon.http.put("/v1/tables/t", json=ORDERS).ok()
        write_arrow(daemon.http, "/v1/tables/t", wide_rows(0, 5000)).ok()
        assert len(daemon.http.get("/v1/tables/t/rows").rows) == 5000
        with pytest.raises(ConnectionError):
            Http(daemon.url).get("/healthz")

        old_key = (tmp_path / "key.pem").read_bytes()
        renewed = Http(daemon.url, tls=issue_certificate(tmp_path))
        new_key = (tmp_path / "key.pem").read_bytes()
        (tmp_path / "key.pem").write_bytes(old_key)
        daemon.reload()
        eventually(lambda: "not reloaded" in daemon.log)
        daemon.http.get("/healthz").ok()

        (tmp_path / "key.pem").write_bytes(new_key)
        daemon.reload()
        eventually(lambda: ": reloaded" in daemon.log)
        renewed.get("/healthz").ok()
        with pytest.raises(ssl.SSLCertVerificationError):
            daemon.http.get("/healthz")
        assert daemon.stop() == 0


def test_a_certificate_that_cannot_be_loaded_stops_the_start(tmp_path):
    files = {"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    with pytest.raises(InvalidInputError, match=r"tls_cert.*cert\.pem"), running_server(tmp_path, **files):
        pass


def test_a_handshake_that_never_comes_is_dropped_like_an_unfinished_head(tmp_path):
    issue_certificate(tmp_path)
    files = {"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    with running_server(tmp_path, client_timeout="200ms", **files) as server, server.http.connect() as silent:
        assert silent.recv(1) == b""  # The socket gives up after 30 s, and the event loop by itself only after 60 s.


def test_a_stop_does_not_wait_for_an_idle_client_to_answer_the_closing(tmp_path, monkeypatch):
    monkeypatch.setattr("rtd.server.listener.STOP_GRACE_S", 3600)
    trust = issue_certificate(tmp_path)
    files = {"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    with running_server(tmp_path, client_timeout="1h", **files) as server:
        idle = trust.wrap_socket(server.http.connect(), server_hostname="127.0.0.1")
        idle.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        read_reply(idle).ok()
        began = time.monotonic()
    with idle:
        assert time.monotonic() - began < 25  # The event loop would wait 30 s for the answer.
