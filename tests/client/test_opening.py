"""`import rtd`, `rtd.connect` and `rtd.open`."""

import asyncio
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

import rtd
from rtd.engine import EngineSettings
from tests.server.test_tls import issue_certificate
from tests.support.daemon import running_server


def loaded_by(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def test_the_public_names():
    errors = {name for name, kind in vars(rtd.errors).items() if isinstance(kind, type)}
    assert set(rtd.__all__) == {"connect", "open", "blocking", "Database", "Table", "WriteResult"} | errors
    assert all(getattr(rtd, name).__name__ == name for name in rtd.__all__)


def test_the_client_does_not_import_the_engine():
    loaded = loaded_by("import rtd; rtd.connect, rtd.blocking")
    assert "rtd.client.table" in loaded
    assert not loaded & {"rtd.engine", "rtd.lake", "rtd.realtime", "rtd.server", "duckdb", "sqlglot", "polars"}


def test_help_imports_nothing_heavy():
    loaded = loaded_by("from rtd.cli import main; sys.argv[1:] = ['--help']; main()")
    assert "typer" in loaded
    assert not loaded & {"pyarrow", "numpy", "aiohttp", "asyncio", "pydantic", "rtd.client", "rtd.engine"}


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://me:secret@127.0.0.1"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(rtd.InvalidInputError, match="URL") as failure:
        rtd.connect(url)
    assert "secret" not in str(failure.value)


async def test_the_url_and_the_token_come_from_the_environment(tmp_path, monkeypatch):
    token = "r" * 32
    (tmp_path / "tokens").write_text(f"read {token}\n")
    (tmp_path / "tokens").chmod(0o600)
    with running_server(tmp_path, tokens_file=tmp_path / "tokens") as server:
        monkeypatch.setenv("RTD_URL", server.url + "/")
        monkeypatch.setenv("RTD_TOKEN", token + "\n")
        async with rtd.connect() as db, rtd.connect(token="wrong") as stranger:
            assert await db.tables() == []
            with pytest.raises(rtd.ForbiddenError):
                await db.create_table("t", {"n": "INT"})
            with pytest.raises(rtd.UnauthenticatedError):
                await stranger.sql("select 1")


async def test_a_private_ca_is_trusted_only_when_named(tmp_path):
    issue_certificate(tmp_path)
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    with running_server(tmp_path, tls_cert=cert, tls_key=key) as server:
        async with rtd.connect(server.url, ca_file=cert) as db, rtd.connect(server.url, retry_s=3600) as wary:
            assert await db.tables() == []
            with pytest.raises(rtd.UnavailableError, match="RTD_CA_FILE"):
                await wary.tables()


async def test_open_may_be_entered_and_left_in_different_tasks_and_a_daemon_serves_the_folder(tmp_path):
    database = rtd.open(tmp_path, commit_interval=3600)
    db = await asyncio.create_task(database.__aenter__())
    await (await db.create_table("t", {"n": "INT"})).write([{"n": 1}])
    await asyncio.create_task(database.__aexit__(None, None, None))
    with running_server(tmp_path) as server:
        async with rtd.connect(server.url) as db:
            assert await db.table("t").count(committed=True) == 1


async def test_a_folder_is_opened_once_at_a_time(tmp_path):
    async with rtd.open(tmp_path, warehouse=tmp_path / "lake") as db:
        with pytest.raises(rtd.RtdError, match="state"):
            await rtd.open(tmp_path).__aenter__()
        await db.create_table("t", {"n": "INT"})
    assert (tmp_path / "lake/default.db/t/schema/schema-0").exists()


async def test_rows_written_in_process_do_not_share_the_callers_memory(tmp_path):
    numbers = np.arange(3)
    async with rtd.open(tmp_path) as db:
        table = await db.create_table("t", {"v": "BIGINT"})
        await table.write(pa.table({"v": numbers}))
        numbers += 100
        assert (await table.read())["v"].to_pylist() == [0, 1, 2]


async def test_a_last_commit_that_fails_raises_and_the_log_keeps_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("rtd.embedded.EngineSettings", partial(EngineSettings, stop_timeout_s=0.5))
    manifests = tmp_path / "warehouse/default.db/t/manifest"

    async def write_and_break():
        async with rtd.open(tmp_path, commit_interval="1h") as db:
            table = await db.create_table("t", {"n": "INT"})
            await table.write({"n": 1}, ack="committed")
            await table.write({"n": 2})
            manifests.rename(tmp_path / "aside")
            manifests.touch()

    with pytest.raises(rtd.UnavailableError, match=r"last commit of default\.t failed.* safe in the log"):
        await write_and_break()
    manifests.unlink()
    (tmp_path / "aside").rename(manifests)
    async with rtd.open(tmp_path) as db:
        assert sorted((await db.table("t").read())["n"].to_pylist()) == [1, 2]
