"""Clients check the server's certificate, and log in with a password, which for rtd is a token."""

import shutil
from dataclasses import replace

import adbc_driver_postgresql.dbapi
import asyncpg
import pandas as pd
import psycopg
import pytest
import sqlalchemy as sa

from tests.server.samples import TOKENS
from tests.server.test_tls import issue_certificate
from tests.support.daemon import running_server
from tests.support.postgres import Postgres
from tests.support.twins import Twin

pytestmark = pytest.mark.sql

TOKEN = TOKENS["read"]
REFUSAL = "password authentication failed"
WHO = "SELECT current_user"


@pytest.fixture(scope="module", params=["rtd", "postgres"])
def guarded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    issue_certificate(folder)
    (folder / "key.pem").chmod(0o600)
    for port in guarded_rtd(folder) if request.param == "rtd" else guarded_postgres(folder):
        yield Twin(f"postgresql://rtd:{TOKEN}@127.0.0.1:{port}/rtd?sslmode=verify-full&sslrootcert={folder}/cert.pem")


def guarded_rtd(folder):
    (folder / "tokens").touch(0o600)
    (folder / "tokens").write_text(f"read {TOKEN}")
    files = {"tokens_file": folder / "tokens", "tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}
    with running_server(folder, postgres=True, **files) as server:
        yield sa.make_url(server.postgres_url).port


def guarded_postgres(folder):
    with Postgres(fsync="off") as server:
        with server.connect() as connection:
            connection.execute(f"CREATE USER rtd PASSWORD '{TOKEN}'")
            connection.execute("CREATE DATABASE rtd")
        for name in ("cert.pem", "key.pem"):
            shutil.chown(shutil.copy(folder / name, server.folder), server.folder.owner())
        server.stop()
        yield server.start(ssl="on", ssl_cert_file="../cert.pem", ssl_key_file="../key.pem").port


@pytest.fixture
def stranger(guarded):
    return replace(guarded, url=guarded.url.replace(TOKEN, "stranger-0123456789abcdef"))


def test_psql(guarded, stranger):
    assert "SSL connection" in guarded.psql(r"\conninfo")
    with pytest.raises(AssertionError, match=REFUSAL):
        stranger.psql(WHO)


def test_psycopg(guarded, stranger):
    with guarded.connect() as connection:
        assert connection.pgconn.ssl_in_use
        assert connection.execute(WHO).fetchall() == [("rtd",)]
    with pytest.raises(psycopg.OperationalError, match=REFUSAL):
        stranger.connect()


async def test_asyncpg(guarded, stranger):
    async with asyncpg.create_pool(guarded.url, min_size=1) as pool:
        assert await pool.fetchval(WHO) == "rtd"
    with pytest.raises(asyncpg.InvalidPasswordError):
        await asyncpg.connect(stranger.url)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy(guarded, stranger, driver):
    assert pd.read_sql_query(WHO, guarded.engine(driver)).to_dict("list") == {"current_user": ["rtd"]}
    with pytest.raises(sa.exc.OperationalError, match=REFUSAL):
        stranger.engine(driver).connect()


def test_jdbc(guarded, stranger, java):
    assert java(guarded, "greet") == [["rtd"]]
    with pytest.raises(AssertionError, match=REFUSAL):
        java(stranger, "greet")


def test_adbc(guarded, stranger):
    with adbc_driver_postgresql.dbapi.connect(guarded.url) as connection, connection.cursor() as cursor:
        cursor.execute(WHO)
        assert cursor.fetchall() == [("rtd",)]
    with pytest.raises(adbc_driver_postgresql.dbapi.Error, match=REFUSAL):
        adbc_driver_postgresql.dbapi.connect(stranger.url)
