"""Positions are stored with the rows, so their texts must stay as the release wrote them."""

import pytest

from rtd.errors import RtdError
from rtd.sources.kafka.positions import Mark, TopicPosition
from rtd.sources.postgres.pgoutput import ChangeId
from rtd.sources.postgres.table import MirrorPosition


@pytest.mark.parametrize(
    ("position", "text"),
    [
        (MirrorPosition("s", 1, 2, 3), '{"version":1,"slot":"s","oid":1,"files":2,"edits":3,"next":null}'),
        (
            MirrorPosition("s", 1, 2, 3, ChangeId(2**64 - 1, 4)),
            '{"version":1,"slot":"s","oid":1,"files":2,"edits":3,"next":[18446744073709551615,4]}',
        ),
        (
            TopicPosition(2, {0: Mark(5, 4, 99), 1: Mark(0)}),
            '{"version":1,"epoch":2,"partitions":{"0":[5,4,99],"1":[0,-1,0]}}',
        ),
    ],
)
def test_a_position_keeps_its_text_and_refuses_any_other_version(position, text):
    assert position.to_text() == text
    assert repr(position.parse(text)) == repr(position)
    for other in (text.replace('"version":1', '"version":2'), text[:-1], "7"):
        with pytest.raises(RtdError, match="newer rtd"):
            position.parse(other)
