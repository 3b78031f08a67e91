import io

import pandas  # noqa: F401 - `rtd write` runs in this process too, and would make Arrow think that there is no pandas.
import pytest

import rtd
from rtd.cli import main
from tests.support.daemon import running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("daemon")) as running:
        yield running


@pytest.fixture
def db(server):
    with rtd.blocking(rtd.connect(server.url)) as database:
        yield database
        for name in database.tables():
            database.drop_table(name)


@pytest.fixture
def write(server, tmp_path, monkeypatch, capsys):
    """Runs `rtd write` in this process, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b"", status=0, url=server.url):
        monkeypatch.setattr("sys.argv", ["rtd", "write", *map(str, arguments), "--url", url])
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as leaving:
            main()
        printed = capsys.readouterr()
        assert leaving.value.code == status, printed.err
        return printed.err + printed.out

    return run
