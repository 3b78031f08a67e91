"""Seeded noise for the parsers and for whole sessions. `RTD_FUZZ_ROUNDS=100` runs a hundred times as much."""

import gc
import logging
import os
import random
import tracemalloc
from contextlib import contextmanager, suppress

import pytest

from rtd.errors import RtdError
from rtd.pgwire import commands, lexer, messages
from rtd.pgwire.host import Limits
from rtd.pgwire.session import Session
from rtd.pgwire.settings import Settings
from tests.pgwire import raw
from tests.support.daemon import eventually

SEEDS = range(int(os.environ.get("RTD_FUZZ_ROUNDS", "1")))
NAMES = ["", "", "a", "b"]
COMMANDS = [
    "begin",
    "begin isolation level read committed, read only",
    "commit",
    "commit and chain",
    "rollback",
    "savepoint a",
    "release savepoint a",
    "rollback to a",
    "set local time zone interval '+02:00' hour to minute",
    "set search_path to \"$user\", 'b', public",
    "set a.b = E'\\u00e9\\101;'",
    "set idle_session_timeout = '1.5h'",
    "set datestyle = iso, dmy",
    "set extra_float_digits = -3",
    "reset all",
    "show all",
    "show timezone /* a /* nested */ comment */",
    "discard all",
    "deallocate a",
    "execute a",
    "execute b(1, $q$;$q$)",
    "fetch forward 2 from a",
    "move all in b",
    "close a",
    "close all",
    "-- ping",
]
QUERIES = [
    "select n from (values (1), (2), (3)) v(n)",
    "select $1::int",
    "prepare b (int, text) as select $1, $2",
    "declare a cursor with hold for select n from (values (1), (2), (3)) v(n)",
    "insert into fuzzed values (1) returning id",
    "copy fuzzed (id) from stdin with (format csv, force_null (id))",
    "copy (select 1) to stdout csv header force quote *",
]
WORDS = [word for sql in COMMANDS + QUERIES for word in sql.split()] + list("'\"$();,-*\\.é") + ["9" * 5000, "/*", "e'"]
READERS = {
    "Q": messages.read_text,
    "f": messages.read_text,
    "P": messages.read_parse,
    "B": messages.read_bind,
    "D": messages.read_target,
    "C": messages.read_target,
    "E": messages.read_execute,
}


@contextmanager
def tracing():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def some_message(chance):
    def name():
        return chance.choice(NAMES)

    sql = chance.choice(QUERIES if chance.random() < 0.2 else COMMANDS)
    values = chance.choices([None, b"1", b"\0\0\0\1", b"\xff"], k=chance.choice([0, 0, 0, 1]))
    formats = chance.choices([0, 1], k=chance.choice([0, 0, 1, 2]))
    return chance.choice(
        [
            raw.query(sql),
            raw.query(f"{chance.choice(COMMANDS)}; {sql}"),
            raw.parse(sql, name(), chance.choices([0, 23, 99999], k=chance.choice([0, 0, 0, 1]))),
            raw.bind(*values, portal=name(), name=name(), formats=formats[:1], results=formats),
            raw.parse(sql) + raw.bind(portal=(portal := name())) + raw.execute(portal, chance.choice([0, 1])),
            raw.describe(chance.choice("SP"), name()),
            raw.execute(name(), chance.choice([0, 1, -1])),
            raw.close(chance.choice("SP"), name()),
            chance.choice([raw.message("d", b"1\n"), raw.COPY_DONE, raw.message("f", b"no\0"), raw.FLUSH]),
            raw.SYNC,
            raw.SYNC,
            raw.SYNC,
        ]
    )


def damage(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        noise = chance.choice([b"", b"\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", chance.randbytes(2)])
        data[at : at + chance.choice([0, 1, len(noise)])] = noise
    return bytes(data)


def frames_of(data, step):
    framer = messages.Framer()
    for at in range(0, len(data), step):
        framer.feed(data[at : at + step])
        while len(framer) >= 5 and len(framer) >= 5 + (header := framer.header())[1]:
            yield header[0], framer.take(5, header[1])


@pytest.mark.parametrize("seed", SEEDS)
def test_messages_are_the_same_wherever_the_bytes_are_cut(seed):
    chance = random.Random(seed)
    data = b"".join(some_message(chance) for _ in range(200))
    for step in (1, 2, 7, 100, len(data)):
        assert b"".join(raw.message(kind, body) for kind, body in frames_of(data, step)) == data


def read_damaged_messages(chance, count):
    parsed = 0
    for _ in range(count):
        with suppress(RtdError):
            messages.read_startup(damage(chance, chance.choice([raw.startup(a="b"), raw.SSL_REQUEST])[4:]))
        data = some_message(chance)
        data = damage(chance, data) if chance.random() < 0.3 else raw.message(chr(data[0]), damage(chance, data[5:]))
        with suppress(RtdError):
            for kind, body in frames_of(data, 16):
                READERS.get(kind, len)(body)
                parsed += 1
    return parsed


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_messages_are_parsed_or_refused_in_little_memory(seed):
    chance = random.Random(seed)
    assert 1000 < read_damaged_messages(chance, 5000) < 5000
    with tracing():
        read_damaged_messages(chance, 500)
        _, peak = tracemalloc.get_traced_memory()
    assert peak < 1 << 20


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_commands_are_parsed_or_refused(seed):
    chance = random.Random(seed)
    settings = Settings("somebody", {}, Limits())
    parsed = 0
    for _ in range(5000):
        words = chance.choice(COMMANDS + QUERIES).split()
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(words) + 1)
            words[at : at + chance.choice([0, 1, 9])] = chance.choices(WORDS, k=chance.randint(0, 2))
        with suppress(RtdError):
            for command in map(commands.parse, lexer.split(chance.choice([" ", " ", " ", ""]).join(words))):
                parsed += 1
                for name, value in getattr(command, "assignments", ()):
                    settings.set(name, value, is_local=False)
    assert 1000 < parsed < 5000


def converse(url, chance):
    """Send noise, and then read to the end. A session that hangs runs into the socket's timeout."""
    script = [some_message(chance) for _ in range(25)]
    for at, data in enumerate(script):
        if chance.random() < 0.05:
            script[at] = raw.message(chr(data[0]), damage(chance, data[5:]))
    opening = raw.startup()
    if chance.random() < 0.1:
        opening = raw.message("", damage(chance, opening[4:]))
    with raw.Client.reach(url) as client:
        if chance.random() < 0.2:  # The client hangs up on bytes whose lengths may be anything.
            client.send(damage(chance, b"".join([opening, *script])))
            return []
        return client.ask(opening, *script, raw.COPY_DONE, raw.SYNC, raw.message("X"), until="")


@pytest.mark.parametrize("seed", SEEDS)
def test_sessions_survive_noise_and_leave_nothing_behind(server, seed, caplog):
    chance = random.Random(seed)
    budget = server.engine.budget
    with raw.limited(server) as (url, host):
        with raw.Client.log_in(url) as client:
            assert client.sql("create table if not exists fuzzed (id int primary key)")[-2] == "C CREATE TABLE"
        replies = {reply for _ in range(60) for reply in converse(url, chance)}
        with tracing():  # The first sessions have filled the caches.
            replies |= {reply for _ in range(20) for reply in converse(url, chance)}
            eventually(lambda: host.counters.sessions == 0)
            gc.collect()
            kept, _ = tracemalloc.get_traced_memory()
        assert {"Z I", "Z T", "Z E", "E 08P01"} <= replies
        assert "E XX000" not in replies, caplog.text
        assert not [record for record in caplog.records if record.levelno >= logging.ERROR], caplog.text
        assert kept < 1 << 20
        assert (host.kept_bytes, budget.requests.used, budget.results.used) == (0, 0, 0)
    gc.collect()
    assert not [found for found in gc.get_objects() if type(found) is Session]
