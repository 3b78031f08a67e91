import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.lake.bucket_reader import live
from rtd.realtime import RealtimeSchemaLayout
from rtd.realtime.admission import admit
from rtd.rows.batches import concat, retractions
from rtd.rows.merging import merge_engine
from tests.support.engines import COLUMNS, ENGINES, VALUES, aggregating
from tests.support.model import Model
from tests.support.tables import definition


class Runs:
    """Sorted runs as flushes and compactions leave them, without any files."""

    def __init__(self, columns, options):
        schema = TableDefinition.from_json(definition({"k": "INT"} | columns, ["k"], options=options)).to_schema("", 0)
        self.engine, self.layout = merge_engine(schema), RealtimeSchemaLayout(schema)
        self.runs, self.count = [], 0

    def flush(self, rows):
        given = pa.schema([*(field.with_nullable(True) for field in self.engine.schema.arrow), ("_kind", pa.string())])
        changes = admit(pa.Table.from_pylist(rows, given), self.engine)
        stored = self.layout.to_store_write(changes.rows, changes.kinds, np.arange(len(rows)), self.count)
        self.count += len(rows)
        self.runs += self.engine.runs(self.layout.to_commit(stored), self.merged() if self.runs else None)

    def compact(self, count):
        if self.runs and (
            self.engine.folds_retractions or not any(retractions(run).any() for run in self.runs[-count:])
        ):
            self.runs[-count:] = [self.engine.merge(concat(self.runs[-count:]))]

    def merged(self):
        return live(self.engine.merge(concat(self.runs)))

    def rows(self):
        return self.merged().select(self.engine.schema.arrow.names).to_pylist() if self.runs else []


@pytest.mark.parametrize("name", [name for name in ENGINES if name != "append"])
def test_the_answer_does_not_depend_on_where_flushes_and_compactions_fall(name):
    options, kinds = ENGINES[name]
    for seed in range(25):
        rng, runs, model = random.Random(seed), Runs(COLUMNS, options), Model(["k", *COLUMNS], ["k"], options)
        for _ in range(5):
            rows = [
                {"k": rng.randrange(8), "_kind": rng.choice(kinds)}
                | {n: rng.choice(VALUES[t]) for n, t in COLUMNS.items()}
                for _ in range(rng.choice([1, 6, 25]))
            ]
            runs.flush(rows)
            for row in rows:
                model.write(row)
            runs.compact(rng.choice([1, 1, 2, 3]))
            assert runs.rows() == sorted(model.rows, key=model.key_of), seed


def test_a_delete_and_a_later_insert_go_to_separate_runs():
    runs = Runs({"a": "INT", "b": "INT"}, ENGINES["partial-removal"][0])
    runs.flush([{"k": 1, "a": 1, "b": 1}])
    runs.flush([{"k": 1, "a": 1, "b": 1, "_kind": "-D"}, {"k": 1, "a": 2}])
    assert [run.column("_VALUE_KIND").to_pylist() for run in runs.runs] == [[0], [3], [0]]
    assert runs.rows() == [{"k": 1, "a": 2, "b": None}]


def test_a_stream_of_retractions_on_one_key_stays_one_run():
    runs = Runs({"a": "BIGINT"}, aggregating(a="sum"))
    runs.flush(
        [
            {"k": 1, "a": 0},
            *({"k": 1, "a": at + step, "_kind": kind} for at in range(500) for step, kind in enumerate(["-U", "+U"])),
        ]
    )
    assert len(runs.runs) == 1
    assert runs.rows() == [{"k": 1, "a": 500}]


@pytest.mark.parametrize(
    ("kind", "terms", "total"),
    [
        ("TINYINT", [100, 100], -56),
        ("DECIMAL(3, 1)", [Decimal("99.9"), Decimal("0.1")], Decimal("-99.9")),
        ("DECIMAL(38, 0)", [Decimal("9" * 38), Decimal("9" * 38), Decimal("-" + "9" * 38)], Decimal("9" * 38)),
        ("DOUBLE", [1e308, 1e308], float("inf")),
    ],
)
def test_a_sum_wraps_and_never_raises(kind, terms, total):
    runs = Runs({"a": kind}, aggregating(a="sum"))
    runs.flush([{"k": 1, "a": term} for term in terms[:2]])
    runs.flush([{"k": 1, "a": term} for term in [None, *terms[2:]]])
    assert runs.rows() == [{"k": 1, "a": total}]


def test_a_sequence_group_aggregates_rows_that_come_late():
    options = {"merge-engine": "partial-update", "fields.n.sequence-group": "a,s", "fields.a.aggregate-function": "sum"}
    runs = Runs({"n": "INT", "a": "INT", "s": "STRING"}, options)
    runs.flush([{"k": 1, "n": 5, "a": 1, "s": "new"}])
    runs.flush([{"k": 1, "n": 2, "a": 10, "s": "late"}, {"k": 1, "n": None, "a": 100, "s": "unordered"}])
    assert runs.rows() == [{"k": 1, "n": 5, "a": 11, "s": "new"}]


def stored(runs, *rows):
    """Add runs as another engine may have stored them, each of one row."""
    for row in rows:
        row = {"_SEQUENCE_NUMBER": runs.count, "_VALUE_KIND": 0, "k": 1} | row
        runs.runs.append(pa.RecordBatch.from_pylist([row], runs.layout.commit))
        runs.count += 1
    return runs


@pytest.mark.parametrize(
    ("kind", "texts", "joined"),
    [
        ("STRING", ["a", "", " \t\u3000", "b "], "a,b "),
        ("STRING", ["", "\N{NO-BREAK SPACE}"], "\N{NO-BREAK SPACE}"),
        ("STRING", [" ", ""], None),
        ("STRING NOT NULL", [" ", ""], ""),
    ],
)
def test_listagg_skips_blank_text(kind, texts, joined):
    rows = [{"k": 1, "s": text} for text in texts]
    written = Runs({"s": kind}, aggregating(s="listagg"))
    for row in rows:
        written.flush([row])
    assert written.rows() == [{"k": 1, "s": joined}]
    assert stored(Runs({"s": kind}, aggregating(s="listagg")), *rows).rows() == [{"k": 1, "s": joined}]


def test_an_aggregation_that_comes_to_ignore_deletes_keeps_the_effect_of_those_stored():
    runs = stored(
        Runs({"a": "INT"}, aggregating(a="sum") | {"ignore-delete": "true"}), {"a": 10}, {"a": 3, "_VALUE_KIND": 3}
    )
    runs.flush([{"k": 1, "a": 1, "_kind": "-D"}])
    assert runs.rows() == [{"k": 1, "a": 7}]


GROUPED = {"merge-engine": "partial-update", "fields.n.sequence-group": "a,b", "fields.b.aggregate-function": "sum"}
GROUPED_COLUMNS = {"n": "INT", "a": "INT", "b": "INT", "c": "INT"}


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_delete_of_a_new_key_outranks_later_rows_of_its_sequence_group(cut):
    deletes = [{"k": 1, "n": sequence, "a": 7, "b": 7, "c": 7, "_kind": "-D"} for sequence in (100, 50)]
    rows = [*deletes, {"k": 1, "n": 1, "a": 1, "b": 1}]
    runs = Runs(GROUPED_COLUMNS, GROUPED)
    runs.flush(rows[:cut])
    assert len(runs.rows()) == (cut == 3)
    if rows[cut:]:
        runs.flush(rows[cut:])
    assert runs.rows() == [{"k": 1, "n": 100, "a": None, "b": 1, "c": None}]


def test_compacted_deletes_keep_their_greatest_sequence():
    runs = Runs(GROUPED_COLUMNS, GROUPED)
    for sequence in (100, 50):
        runs.flush([{"k": 0, "n": 0}, {"k": 1, "n": sequence, "_kind": "-D"}, {"k": 2, "n": 0}])
    runs.runs = [runs.engine.merge(concat(runs.runs))]
    assert [row["k"] for row in runs.rows()] == [0, 2]
    runs.flush([{"k": 1, "n": 70, "a": 1}])
    assert runs.rows()[1] == {"k": 1, "n": 100, "a": None, "b": None, "c": None}


def test_a_stored_retraction_that_comes_first_seeds_its_row_as_in_java():
    retraction = {"n": 100, "a": 7, "b": 7, "c": 7, "_VALUE_KIND": 3}
    runs = stored(Runs(GROUPED_COLUMNS, GROUPED), retraction, {"n": 1, "a": 1, "b": 1})
    assert runs.rows() == [{"k": 1, "n": 100, "a": None, "b": 1, "c": 7}]


def test_a_descending_sequence_keeps_the_lowest():
    runs = Runs({"n": "INT"}, {"sequence.field": "n", "sequence.field.sort-order": "descending"})
    runs.flush([{"k": 1, "n": 2}, {"k": 1, "n": 1}, {"k": 1, "n": 3}, {"k": 1, "n": None}])
    assert runs.rows() == [{"k": 1, "n": 1}]


@pytest.mark.parametrize(
    ("kind", "options", "advice"),
    [
        ("INT", {"merge-engine": "first-row"}, "ignore-delete"),
        ("INT", {"merge-engine": "partial-update"}, "remove-record-on-delete"),
        ("INT", aggregating(a="max"), "fields.a.ignore-retract"),
        ("INT", aggregating(a="product"), "divided by zero"),
        ("INT NOT NULL", aggregating(a="sum"), "NOT NULL"),
    ],
)
def test_a_retraction_that_no_reader_could_merge_is_refused(kind, options, advice):
    with pytest.raises(InvalidInputError, match=f"row 2 is a retraction.*{advice}"):
        Runs({"a": kind}, options).flush([{"k": 1, "a": 1}, {"k": 1, "a": 0, "_kind": "-D"}])
