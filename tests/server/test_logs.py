import logging
import os

import pytest

from rtd.server import Config
from rtd.server.logs import LineFormatter, Redactor
from tests.server.samples import ORDERS
from tests.support.daemon import Daemon, eventually
from tests.support.proxy import Reply

SECRET = "wJalrXUtnFEMI/K7MDENG+bPxRfiCY"


def formatted(message, *, level=logging.INFO, error=None, journal=False, **settings):
    record = logging.LogRecord("rtd.test", level, "", 0, message, (), error and (type(error), error, None))
    return LineFormatter(Redactor(Config(**settings)), journal=journal).format(record)


def test_journal_lines_carry_a_priority_and_no_time():
    assert formatted("ready", journal=True) == "<6>rtd.test: ready"
    text = formatted("failed", level=logging.ERROR, error=ValueError("two\nlines"), journal=True)
    assert text == "<3>rtd.test: failed\n<3>  ValueError: two\n<3>  lines"


def test_users_text_cannot_forge_a_line_or_steer_a_terminal():
    assert formatted("table a\n<0>b\r\x1b[2J", journal=True) == r"<6>rtd.test: table a\n<0>b\r\x1b[2J"


@pytest.mark.parametrize(
    "storage", [{"secret": SECRET}, {"client_kwargs": {"aws_secret_access_key": SECRET}}, {"account_key": SECRET}]
)
def test_storage_secrets_are_hidden_in_messages_and_tracebacks(storage):
    text = formatted(f"sent {SECRET}", error=OSError(SECRET), storage=storage | {"endpoint_url": "http://store.test"})
    assert text.count("***") == 2
    assert SECRET not in text


def test_passwords_in_urls_are_hidden():
    assert formatted("sftp://me:p@ss@host/w and http://host:80/a@b").endswith(
        "sftp://***@host/w and http://host:80/a@b"
    )


def test_the_query_of_the_warehouse_url_is_hidden():
    assert formatted("sent hunter2-hunter2", warehouse="dav://host/w?a=1&token=hunter2-hunter2").endswith("sent ***")


def test_a_store_that_echoes_the_secret_leaks_it_to_no_reply_or_journal(tmp_path, s3, proxy):
    log = tmp_path / "daemon.log"
    log.touch()
    stream = os.stat(log)
    env = s3.through(proxy).env | {
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}",
    }
    echo = Reply(403, {}, f"<Error><Code>AccessDenied</Code><Message>bad key {SECRET}</Message></Error>".encode())
    with Daemon(tmp_path, warehouse=s3.url, env=env, log_level="debug") as daemon:
        daemon.http.put("/v1/tables/t", json=ORDERS).ok()
        proxy.inject(lambda request: echo, times=None)
        assert "bad key ***" in daemon.http.get("/v1/tables").error(503)
        eventually(lambda: "GET /v1/tables 503" in daemon.log)
        daemon.kill()
        assert daemon.start(wait=False).process.wait(60) != 0
        assert "bad key ***" in daemon.log.splitlines()[-1]
        assert SECRET not in daemon.log
        assert "botocore" not in daemon.log
        assert "<6>rtd.server.daemon: ready" in daemon.log.splitlines()
