import csv
import gzip
import io
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import QueryParams

from rtd.codecs import media
from rtd.codecs.decoding import ReadOptions, bodies, decode, delimited
from rtd.errors import InvalidInputError, TooLargeError
from tests.codecs.samples import decoded, schema_of

SHOP = schema_of(["id"], id="BIGINT NOT NULL", name="STRING", price="DOUBLE")
CLEAN = 'id,name,price\n1,"Zoë, Jr.",12.5\n2,NA,NA\n3,"NA",1300\n'
ROWS = {"id": [1, 2, 3], "name": ["Zoë, Jr.", None, "NA"], "price": [12.5, None, 1300]}
SEMICOLONS = 'id;name;price\n1;Zoë, Jr.;12,5\n2;;\n3;"NA";1.300\n'


@pytest.mark.parametrize("schema", [SHOP, None], ids=["known", "inferred"])
@pytest.mark.parametrize(
    "body",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n  \n,,\n"),
        CLEAN.replace(",", ", ").replace("Zoë,  ", "Zoë, "),
        CLEAN.replace("id,name", "id ,name "),
        CLEAN.replace("1300", '"1,300.0"').replace(",NA\n", ',"N/A"\n'),
        *(CLEAN.encode(charset) for charset in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        gzip.compress(CLEAN.encode(), mtime=0),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", "|"),
        "sep=;\n" + SEMICOLONS,
        "Prices\n" + CLEAN,
        "Prices,,\n,,\n" + CLEAN,
        "Exported,2024-01-01\nBy,Ann\n\n" + CLEAN,
    ],
    ids=lambda body: repr(body[:24]),
)
def test_untidy_files_give_the_rows_of_a_clean_one(body, schema):
    assert decoded(body, media.CSV, schema).to_pydict() == ROWS


@pytest.mark.parametrize(
    ("body", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "line 2: the byte 0xEB .*encoding=", {"encoding": "cp1252"}),
        (CLEAN.partition("\n")[2], "line 1 should be the header.*names=", {"names": ("id", "name", "price")}),
        ("9,Al,1\n" + CLEAN, "line 2 looks like the header.*skip_rows=1", {"skip_rows": 1}),
        (CLEAN + "Total,,1312.5\n", "line 5 .*totals.*skip_footer=1", {"skip_footer": 1}),
        (CLEAN + "(3 rows)\n", "line 5 has 1 field, but.*skip_footer=", {"skip_footer": 1}),
        (CLEAN.replace("\n", ",x\n"), "line 1: there is no column 'x'.*ignore_unknown=True", {"ignore_unknown": True}),
        (CLEAN.replace("NA,NA", "-,-"), "line 3, column 'price': '-' is not a number", {"null": ("-",)}),
        (SEMICOLONS.replace(";", "^"), "line 2 has 3 fields.*delimiter=", {"delimiter": "^"}),
    ],
)
def test_a_refusal_names_the_line_and_an_option_settles_it(body, message, options):
    with pytest.raises(InvalidInputError, match=message):
        decoded(body, media.CSV, SHOP)
    assert decoded(body, media.CSV, SHOP, **options).to_pydict() == ROWS


def test_between_semicolons_a_point_may_mark_thousands():
    with pytest.raises(InvalidInputError, match=r"line 2, column 'price': '1\.300' .*decimal="):
        decoded("id;price\n1;1.300\n", media.CSV, SHOP)
    for mark, price in ((",", 1300), (".", 1.3)):
        assert decoded("id;price\n1;1.300\n", media.CSV, SHOP, decimal=mark)["price"].to_pylist() == [price]


def test_na_in_a_text_key_is_neither_guessed_to_be_null_nor_text():
    countries = schema_of(["code"], code="STRING NOT NULL")
    with pytest.raises(InvalidInputError, match=r"line 3, column 'code': null .*null=''"):
        decoded("code\nFR\nNA\n", media.CSV, countries)
    assert decoded("code\nFR\nNA\n", media.CSV, countries, null=("",))["code"].to_pylist() == ["FR", "NA"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [('1,"open\n2,b\n', "line 2: a quote is never closed"), ('1,a\n2,"b"c\n', "line 3: text follows a closing quote")],
)
def test_a_broken_quote_swallows_no_rows(rows, message):
    with pytest.raises(InvalidInputError, match=message):
        decoded("id,name\n" + rows, media.CSV, SHOP)
    assert decoded("id,name\n" + rows, media.CSV, SHOP, no_quotes=True).num_rows == 2


def test_where_every_field_is_quoted_quotes_do_not_make_na_text():
    body = '"id","name","price"\n"1","NA","NA"\n'
    with pytest.raises(InvalidInputError, match=r"line 2, column 'name': 'NA' may be null or text.*null='NA'"):
        decoded(body, media.CSV, SHOP)
    assert decoded(body, media.CSV, SHOP, null=("NA",)).to_pylist() == [{"id": 1, "name": None, "price": None}]
    assert decoded(body.replace('"NA"\n', '""\n'), media.CSV, SHOP, null=("",))["name"].to_pylist() == ["NA"]


def test_one_known_column_may_hold_other_delimiters():
    assert decoded("tags\na|b\n1|2\n", media.CSV, schema_of(tags="STRING"))["tags"].to_pylist() == ["a|b", "1|2"]


def test_text_keeps_its_spaces_and_inner_quotes_unless_trimmed():
    body = 'id,name\n1, 5" disk \n2,"a\n\n,\nb"\n'
    assert decoded(body, media.CSV, SHOP)["name"].to_pylist() == [' 5" disk ', "a\n\n,\nb"]
    assert decoded(body, media.CSV, SHOP, trim=True)["name"][0].as_py() == '5" disk'


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_counted_through_blocks_blank_lines_and_quoted_breaks(end):
    body = f"id,name{end}" + f'1,"é{end}b"{end}{end}' * 120_000
    assert decoded(body, media.CSV, SHOP)["name"].unique().to_pylist() == [f"é{end}b"]
    with pytest.raises(InvalidInputError, match="line 360002, column 'id': 'x'"):
        decoded(f"{body}x,y{end}", media.CSV, SHOP)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_no_row_is_lost_between_blocks_with_quotes_and_blank_lines(end):
    body = f"id,name{end},{end}" + "".join(f'{n},"{"x" * 1000}"{end}' for n in range(1200))
    assert decoded(body, media.CSV, SHOP)["id"].to_pylist() == list(range(1200))


@pytest.mark.parametrize("delimiter", [",", ", ", "\t", "^", "\\"])
def test_damaged_text_is_read_or_refused_alike_wherever_its_blocks_end(delimiter, monkeypatch):
    chance = random.Random(1)
    fields = ["x", "1", "", " ", "NA", '""', '"q"', '"a""b"', '5" disk', f'"a{delimiter}b"', '"a\r\n\nb"', "é"]
    monkeypatch.setattr(delimited, "_FOOTER_CHARS_MAX", 8)

    def outcome(text, block_bytes):
        monkeypatch.setattr(bodies, "BLOCK_BYTES", block_bytes)
        try:
            return decoded(text, media.CSV, schema_of(a="STRING", b="STRING"), delimiter=delimiter[0], null=("",))
        except InvalidInputError:
            return None

    read = 0
    for _ in range(150):
        end = chance.choice(["\n", "\r\n", "\r"])
        rows = "".join(delimiter.join(chance.choices(fields, k=2)) + end for _ in range(10))
        at = chance.randrange(len(rows))
        text = f"a{delimiter}b{end}" + rows[:at] + chance.choice(['"', delimiter, end, " ", ""]) + rows[at:]
        whole = outcome(text, 1000)
        assert outcome(text, chance.randint(10, 40)) == whole, text
        read += whole is not None
    assert 30 < read < 120


def test_any_ascii_character_may_be_the_delimiter():
    schema = schema_of(é="STRING", ü="STRING")
    for mark in sorted(set(map(chr, range(1, 128))) - set('"\r\n')):
        rows = decoded(f'é{mark}ü\n{mark}\n"á{mark}\n"{mark}í\n', media.CSV, schema, delimiter=mark)
        assert rows.to_pylist() == [{"é": f"á{mark}\n", "ü": "í"}], mark


def test_a_row_above_the_limit_is_refused():
    with pytest.raises(TooLargeError, match="line 2: a row is longer than the limit of 16 MiB"):
        decode(b'id,name\n1,"' + b"x" * (18 << 20) + b'"\n', media.CSV, SHOP, limit_bytes=1 << 30)


def test_a_field_may_be_longer_than_the_csv_module_allows_by_default():
    assert decoded(f'id,name\n1,"{"x" * 200_000}"\n', media.CSV, SHOP)["name"].to_pylist() == ["x" * 200_000]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_skipped_lines_may_fill_several_blocks(end):
    body = f'say "{"x" * 1000}{end}' * 1500 + CLEAN.replace("\n", end)
    assert decoded(body, media.CSV, SHOP, skip_rows=1500).to_pydict() == ROWS


@given(st.lists(st.lists(st.text('ab,;"\r\n \t', min_size=1).filter(str.strip), min_size=2, max_size=2), max_size=6))
def test_what_python_writes_is_read_back(rows):
    rows = [[f"x{one}", other] for one, other in rows]
    file = io.StringIO()
    csv.writer(file).writerows([["a", "b"], *rows])
    read = decoded(file.getvalue(), media.CSV, schema_of(a="STRING", b="STRING"))
    assert [list(row.values()) for row in read.to_pylist()] == rows


def test_a_charset_parameter_names_the_encoding():
    table = decode(CLEAN.encode("cp1252"), "text/csv; charset=windows-1252", SHOP, limit_bytes=1 << 20)
    assert table.to_pydict() == ROWS


def test_options_come_from_a_query():
    query = {"delimiter": "tab", "null": ["-", "?"], "skip-rows": "2", "names": "a,b", "trim": "", "ack": "committed"}
    expected = ReadOptions(delimiter="\t", null=("-", "?"), skip_rows=2, names=("a", "b"), trim=True)
    assert ReadOptions.from_query(query) == expected


@pytest.mark.parametrize(
    "query",
    ["delimiter=ab", "skip-rows=-1", "decimal=x", "date-order=ymd", "time-zone=../x", "encoding=zlib", "trim=maybe"],
)
def test_a_bad_option_is_named(query):
    with pytest.raises(InvalidInputError, match=query.partition("=")[0].replace("-", "[-_]")):
        ReadOptions.from_query(QueryParams(query))


@pytest.mark.parametrize("above", ["", "a,b\n"])
def test_a_line_of_a_million_fields_is_refused_without_making_them(above, monkeypatch):
    monkeypatch.setattr("pyarrow.csv.read_csv", lambda *_: pytest.fail("Arrow would make a cell of each field"))
    body = (above + "ab," * 1_100_000 + "x\n").encode()
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInputError, match="4097"):
            decoded(body, media.CSV, schema_of([], a="STRING", b="STRING"))
        assert tracemalloc.get_traced_memory()[1] < 10 * len(body)  # A string for each field takes 20 times its text.
    finally:
        tracemalloc.stop()


def test_blank_lines_are_passed_over_without_being_parsed(monkeypatch):
    lines = []
    reader = csv.reader
    monkeypatch.setattr(csv, "reader", lambda source, **how: reader((lines.append(s) or s for s in source), **how))
    assert decoded("\n" * 10_000 + "a,b\n1,2\n", media.CSV, schema_of([], a="STRING", b="STRING")).num_rows == 1
    assert 0 < len(lines) < 100
