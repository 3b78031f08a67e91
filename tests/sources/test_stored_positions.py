"""Positions are stored with the rows, so their texts must stay as the release wrote them."""

import base64
import zlib

import pytest

from rtd.errors import RtdError
from rtd.sources.kafka.positions import Mark, TopicPosition
from rtd.sources.postgres.definition import Cell, Column, Definition, Part
from rtd.sources.postgres.position import ChangeId, Checkpoint, Entry, FirstPosition, Position, parse_position
from rtd.sources.postgres.settings import TableName
from rtd.sources.postgres.types import Spelling


def assert_refuses_other_versions(parse, text):
    for other in (text.replace('"version":', '"version":9', 1), text[:-1], "7"):
        with pytest.raises(RtdError, match="newer rtd"):
            parse(other)


def test_a_topics_position_keeps_its_text():
    position = TopicPosition(2, {0: Mark(5, 4, 99), 1: Mark(0)})
    text = '{"version":1,"epoch":2,"partitions":{"0":[5,4,99],"1":[0,-1,0]}}'
    assert position.to_text() == text
    assert repr(position.parse(text)) == repr(position)
    assert_refuses_other_versions(position.parse, text)


@pytest.mark.parametrize(
    ("position", "text"),
    [
        (FirstPosition("s", 1, 2, 3), '{"version":1,"slot":"s","oid":1,"files":2,"edits":3,"next":null}'),
        (
            FirstPosition("s", 1, 2, 3, ChangeId(2**64 - 1, 4)),
            '{"version":1,"slot":"s","oid":1,"files":2,"edits":3,"next":[18446744073709551615,4]}',
        ),
    ],
)
def test_a_mirrors_first_position_is_still_read(position, text):
    assert parse_position(text) == position
    assert_refuses_other_versions(parse_position, text)


@pytest.mark.parametrize(
    ("position", "text"),
    [
        (Position("s", 1), '{"version":2,"slot":"s","offset":1}'),
        (
            Position("s", 1, 2, "c", "d", ChangeId.before(4), 5, 6, (9, 10), (7, 8)),
            '{"version":2,"slot":"s","offset":1,"outside_snapshot":2,"copy":"c","definition":"d",'
            '"last":[3,9007199254740992],"commit_us":5,"server_start_us":6,"migrated":[9,10],"skip":[7,8]}',
        ),
    ],
)
def test_a_mirrors_position_keeps_its_text(position, text):
    assert position.to_text() == text
    assert parse_position(text) == position
    assert_refuses_other_versions(parse_position, text)


def test_a_mirrors_definition_keeps_its_text():
    def packed(text):
        return base64.b64encode(zlib.compress(text.encode())).decode()

    column = Column(1, "id", Spelling("d", {"a": 2}), 3, True, False, ("a",))
    part = Part(4, "link", 5, 6, 7, (Cell(1, 23, 1),), 8, 9, 10, (Cell(2, 0, 0),), (1,))
    definition = Definition((column,), (1,), 11, (part,), "then", 12)
    text = (
        '{"version":1,"columns":[[1,"id",["d",{"a":2}],3,true,false,["a"]]],"key":[1],"key_oid":11,'
        '"parts":[[4,"link",5,6,7,[[1,23,1]],8,9,10,[[2,0,0]],[1]]],"counting_since":"then","unsettled_until":12}'
    )
    assert zlib.decompress(base64.b64decode(definition.to_text())).decode() == text
    assert Definition.parse(packed(text)) == definition
    assert_refuses_other_versions(lambda other: Definition.parse(packed(other)), text)


def test_a_mirrors_checkpoint_keeps_its_text():
    tables = {"db.t": Entry("c", ChangeId(3, 4), 5)}
    checkpoint = Checkpoint("1/2", 1, tables, [(TableName("public", "t"), 6)], {"public.t.secret": [(6, 2)]})
    text = (
        '{"version":1,"system":"1/2","timeline":1,"tables":{"db.t":["c",[3,4],5]},"oids":[[["public","t"],6]],'
        '"withheld":{"public.t.secret":[[6,2]]}}'
    )
    assert checkpoint.encode() == text.encode()
    assert Checkpoint.decode(text.encode(), "note") == checkpoint
    assert_refuses_other_versions(lambda other: Checkpoint.decode(other.encode(), "note"), text)
