import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimijax.errors import UserError
from kimijax.fit import Result, read_table
from kimijax.fit.tables.numbers import parse_number

PLAIN = "arm,params,flops,loss\nbase,1200000000,3e18,2.51\nnew,1234567,6e18,2.125\n"
RECORDS = [
    {"arm": "base", "params": "1.2B", "flops": 3e18, "loss": 2.51},
    {"Arm": "new", "params": 1234567, "flops": 6e18, "loss": 2.125},
]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "runs.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "sep=;\n" + PLAIN.replace(",", ";").replace(".", ","),
        "Ladder, final loss\n,,,\n\n" + PLAIN.replace("\nnew", "\n,,,\n# note\nnew"),
        PLAIN.replace("arm,params,flops,loss", " ARM , Params,FLOPs,Val Loss,"),
        PLAIN.replace("1200000000", "1.2B").replace("1234567", '"1,234,567"'),
        "arm;params;flops;loss\nbase;1,2 B;3,00E+18;2,51\nnew;1.234.567;6E+18;2,125",
        PLAIN.replace("\nnew", "\narm,params,flops,loss\nnew"),
        "|arm|params|flops|loss|\n|---|---|---|---|\n|base|1.2B|3e18|2.51|\n|new|1234567|6e18|2.125|",
        "\n\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS, indent=2),
        "```json\n// runs\n" + "\n".join(map(json.dumps, RECORDS)) + "\n```",
    ],
)
def test_tables_as_people_save_them(read, content):
    table = read(content)
    assert table.results() == [
        Result("base", 3e18, 2.51, params=1.2e9, tokens=3e18 / 7.2e9),
        Result("new", 6e18, 2.125, params=1234567, tokens=6e18 / (6 * 1234567)),
    ]
    assert table.left_out == []


@given(st.floats(1e-3, 1e25), st.sampled_from(["{!r}", "{:.17E}", "{:,.20f}"]), st.booleans())
def test_numbers_round_trip(value, style, european):
    text = style.format(value)
    if european:
        text = text.translate(str.maketrans(".,", ",."))
    assert parse_number(text, "," if european else ".") == value


def test_an_ambiguous_number_needs_the_decimal_mark(read):
    content = "flops;loss\n1000;2,125\n"
    with pytest.raises(UserError, match=r"line 2, column 'loss'.*2.125 or 2125.*--decimal"):
        read(content)
    assert read(content, decimal=",").results()[0].loss == 2.125


def test_a_mantissa_has_no_thousands(read):
    assert read('flops,loss\n"1,200e+16",3\n').results()[0].flops == 1.2e16


def test_letter_case_does_not_split_an_arm(read):
    results = read("arm,flops,loss\nBase,1,3\nbase,2,2\nbase,3,1").results()
    assert {result.arm for result in results} == {"base"}


def test_every_dropped_row_is_listed(read):
    table = read(
        "arm,flops,loss,status\na,1,3,finished\na,2,,\na,3,NaN,Finished\na,4,9,diverged\n"
        ",5,2,\na,0,2,\nb,1,2,\n",
        where=["arm!=b"],
    )
    assert len(table.results()) == 1
    assert table.left_out == [
        "line 3 (a): its loss is blank",
        "line 4 (a): its loss is NaN",
        "line 5 (a): its status is 'diverged'",
        "line 6: it has no arm",
        "line 7 (a): its flops is 0",
        "1 row that --where does not select",
    ]


def test_columns_are_mapped_and_rows_selected(read):
    table = read(
        "data,N,D,loss,bpb\nC4,1e9,2e10,9,1.1\nc4,2e9,2e10,9,1.0\npile,1e9,2e10,9,1.2\n",
        columns={"params": "n", "tokens": "D", "loss": "bpb"},
        where=["data=c4|web", "N<1.5B", "D=20B"],
    )
    assert table.results() == [Result("all", 1.2e20, 1.1, params=1e9, tokens=2e10)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, r"runs\.csv .*header"),
        (b"PK\x03\x04abc", {}, r"runs\.csv .*CSV, TSV or JSON"),
        ("flops,loss\n", {}, "--column status="),
        ("flops,bpb\n1,2", {}, "bpb.*--column loss=NAME"),
        ("params,loss\n1,2", {}, "--column flops=NAME"),
        ("flops,val_loss,final_loss\n1,2,3", {}, "'val_loss' and 'final_loss'"),
        ("flops,loss\n1,2,5", {}, "line 2: 3 cells"),
        ("flops,loss\n1,low", {}, "line 2, column 'loss': 'low'"),
        ('{"flops": 1, "loss": 2}\n{"flops": ', {}, "line 2: .*JSON"),
        (PLAIN, {"columns": {"los": "x"}}, "--column los: .*'loss'"),
        (PLAIN, {"columns": {"loss": "flop"}}, "'flop'.*'flops'"),
        (PLAIN, {"where": ["loss"]}, "--where loss:"),
        (PLAIN, {"where": ["loss<low"]}, "--where loss<low: 'low'"),
    ],
)
def test_mistakes_name_their_cause(read, content, options, message):
    with pytest.raises(UserError, match=message):
        read(content, **options)
