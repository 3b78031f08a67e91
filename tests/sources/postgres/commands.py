"""Runs `rtd` commands in the test's own process, against a mirror's daemon."""

import sys
from typing import NamedTuple

import pytest

from rtd.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self.out

    def failure(self):
        """The last line of standard error, which has the cause."""
        assert self.status == 1, self.out + self.err
        return self.err.splitlines()[-1]


def command_for(http, monkeypatch, capsys):
    def run(*arguments):
        host, port = http.address
        monkeypatch.setattr(sys, "argv", ["rtd", "--url", f"http://{host}:{port}", *arguments])
        with pytest.raises(SystemExit) as leaving:
            main()
        return Ran(leaving.value.code, *capsys.readouterr())

    monkeypatch.delenv("PGPASSWORD", raising=False)
    return run
