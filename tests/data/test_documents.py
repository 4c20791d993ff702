"""Reading sources, and dividing them into training and held-out text."""

import bz2
import csv
import gzip
import json
import lzma
import re
import shutil
from unittest import mock

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from kimijax.data import Source, read_documents
from kimijax.data.sources import readers
from kimijax.data.splits.texts import SplitText
from kimijax.errors import Limit, UserError
from kimijax.storage.text import read_chunks

COMPRESSORS = {
    ".gz": gzip.compress,
    ".zst": zstandard.compress,
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
    ".dz": gzip.compress,
}


def read(path, **keys):
    return list(read_documents(Source(path=str(path), **keys)))


def split(*paths, share=0.02):
    return list(SplitText(tuple(Source(path=str(path)) for path in paths), share))


def write_parquet(path, **columns):
    arrow = pytest.importorskip("pyarrow")
    path.parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("pyarrow.parquet").write_table(arrow.table(columns), path, 300)
    return path


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_to_their_last_frame(tmp_path, jsonl, documents, suffix):
    path = tmp_path / f"a.jsonl{suffix}"
    path.write_bytes(COMPRESSORS[suffix](jsonl.read_bytes()) * 2)
    assert read(path) == documents * 2


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_download_that_was_cut_short_is_refused(tmp_path, jsonl, suffix):
    path = tmp_path / f"a.jsonl{suffix}"
    path.write_bytes(COMPRESSORS[suffix](jsonl.read_bytes())[:-20])
    with pytest.raises(UserError, match=rf"a\.jsonl\{suffix}"):
        read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    text = "Café “au lait”\n\ncosts 3 €\n"
    (tmp_path / "a.txt").write_text(text, encoding, newline=newline)
    line = json.dumps({"text": text}, ensure_ascii=False)
    (tmp_path / "b.jsonl").write_text(f"\n{line}\n  \n{line}", encoding, newline=newline)
    assert read(tmp_path) == [text] * 3


def test_blank_documents_are_dropped_and_half_characters_replaced(tmp_path, write_jsonl):
    path = write_jsonl(tmp_path / "a.jsonl", ["", None, " \n", "a\ud83d", "b\u2028c"], "body")
    assert read(path, text_field="body") == ["a\ufffd", "b\u2028c"]


def test_parquet(tmp_path, documents):
    path = write_parquet(tmp_path / "a.parquet", text=[*documents, None], n=range(1001))
    assert read(path) == documents
    with pytest.raises(UserError, match=r"row 1: 'n' .*int"):
        read(path, text_field="n")
    with pytest.raises(UserError, match=r"'txt'.*text_field.*'text'"):
        read(path, text_field="txt")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: .*JSON"),
        ("a.jsonl", b'{"content": "a"}', "line 1: .*'text'.*text_field.*content"),
        ("a.jsonl", b'{"messages": []}', r"data\.format=chat"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: 'text' .*list"),
        ("a.json", b'[{"text": "a"}, 1]', "item 2: "),
        ("a.json", b'[\n{"text": "a"},\n{"text"', "JSON.*line 3"),
        pytest.param("a.jsonl", b'{"text": ' + b"[" * 10**5, "line 1: .*JSON", id="deep"),
        ("a.parquet", b"PAR1", "Parquet|pyarrow"),
        ("a.csv", b"text\na, b", r"line 2: 2 \D* 1\b"),
        ("a.csv", b'text\n"a\nb', "line 3: "),
        ("a.csv", b"id,body\n1,a", "line 2: .*'text'.*body"),
        ("a.warc.gz", gzip.compress(b"WARC/1.0\r\n", mtime=0), r" \.warc"),
        ("a.warc.wet", b"WARC/1.0\r\n", r" \.wet"),
        ("a.png", b"\x89PNG\0\0", "UTF-8"),
        ("a.txt", b" \n", "JSON, CSV"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*({message})"):
        read(tmp_path / name)


def test_folders_and_globs(tmp_path, caplog):
    files = {"b.txt": "b", "a/z[1].md": "z", "a/y.txt": "y", ".git/x": "x", "c.bin": "\0"}
    for name, text in {**files, "package.json": '{\n"name": 1}'}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert read(tmp_path) == ["y", "z", "b"]
    assert "c.bin" in caplog.text and "package.json" in caplog.text
    (tmp_path / "a/loop").unlink()
    assert read(tmp_path / "**") == ["y", "z", "b"]
    assert read(tmp_path / "**/*.txt") == ["y", "b"]
    assert read(tmp_path / "a/z[1].md") == ["z"]
    with pytest.raises(UserError, match=r"\*\.md: "):
        read(tmp_path / "*.md")


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("gbk", "我们用同样的数据训练了五个不同大小的模型。然后比较它们在验证集上的损失。"),
        ("shift_jis", "同じデータで大きさの違う五つのモデルを学習し、その損失を比べました。"),
        ("cp1251", "Мы обучили пять моделей разного размера и сравнили их потери."),
    ],
)
def test_text_in_a_legacy_encoding(tmp_path, encoding, line, caplog):
    text = "".join(f"{number}. {line}\n" for number in range(20))
    (tmp_path / "a.txt").write_text(text, encoding)
    (tmp_path / "b.jsonl.gz").write_bytes(
        gzip.compress(json.dumps({"text": text}, ensure_ascii=False).encode(encoding))
    )
    assert read(tmp_path) == [text] * 2
    assert re.search(r"a\.txt .*UTF-8", caplog.text)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1))
def test_utf_8_is_never_taken_for_anything_else(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "utf-8.txt"
    path.write_bytes((text * 3).encode())
    with mock.patch("kimijax.storage.text._CHUNK", 5):
        assert "".join(read_chunks(path)) == text * 3


TEXTS = ['He said "no", twice;\nthen left.', "naïve\ttabs", "3.10"]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("above", ["", "sep=;\n", "Export of Monday, by hand\n\n"])
@pytest.mark.parametrize("header", [["id", "text"], ["", " Text "], ["text"]])
def test_a_table_with_a_column_of_text(tmp_path, separator, above, header):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        file.write(above)
        rows = [[number, text][-len(header) :] for number, text in enumerate(TEXTS)]
        csv.writer(file, delimiter=separator if header[1:] else ",").writerows([header, *rows, []])
    assert read(tmp_path) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '```csv\nid, text\n1, one\n2, "# two, three"\n```\n'),
        ("a.jsonl", '```json\n# notes\n{"text": "one"}\n// more\n{"text": "# two, three"}\n```\n'),
        ("a.json", '// notes\n[{"text": "one"},\n  # more\n  {"text": "# two, three"}]\n'),
    ],
)
def test_records_as_they_are_typed_or_pasted(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read(tmp_path) == ["one", "# two, three"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array(tmp_path, indent):
    (tmp_path / "a.json").write_text(json.dumps([{"text": t} for t in TEXTS], indent=indent))
    (tmp_path / "results.csv").write_text("arm,loss\nmuon,2.5\n")
    assert read(tmp_path) == TEXTS


PIECES = [
    b'{"text": ',
    b"text",
    b'"',
    b",",
    b"\n",
    b"[",
    b"]",
    b"}",
    b"1",
    b"\xff\xfe",
    b"\x1f\x8b",
]


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.jsonl", "a.csv", "a.txt.zst", "a.parquet"])
@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=4), max_size=12).map(b"".join))
def test_any_bytes_give_documents_or_a_message(tmp_path_factory, name, content):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(content)
    try:
        assert all(text.encode() for text in read(path))
    except UserError as error:
        assert name in str(error)


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "kimijax.storage.text.LINE_CHARACTERS", Limit("Characters", 10**6, "Cut it.")
    )
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b" " * 10**6) * 1000)
    with pytest.raises(UserError, match=r"a\.jsonl\.gz: .*1,000,000"):
        read(tmp_path)


@given(st.lists(st.text("ab \n", max_size=30)), st.integers(1, 20))
def test_cutting_loses_nothing_and_ignores_how_the_text_arrives(chunks, limit):
    pieces = list(readers.cut(chunks, limit))
    assert "".join(pieces) == "".join(chunks)
    assert all(0 < len(piece) <= limit for piece in pieces)
    assert pieces == list(readers.cut(["".join(chunks)], limit))


def test_a_long_file_is_cut_at_paragraphs(tmp_path):
    text = "A line.\nAnother line.\n\n" * 100_000
    (tmp_path / "a.txt").write_text(text)
    pieces = read(tmp_path / "a.txt")
    assert "".join(pieces) == text
    assert [piece[-2:] for piece in pieces] == ["\n\n"] * 3


def test_a_documents_split_depends_on_its_text_alone(tmp_path, jsonl, documents, write_jsonl):
    splits = dict(split(jsonl, share=0.1))
    assert list(splits) == documents
    assert 70 < sum(splits.values()) < 130  # Three standard deviations.
    moved = shutil.copy(jsonl, tmp_path / "moved.jsonl")
    more = write_jsonl(tmp_path / "more.jsonl", ["new", *reversed(documents)])
    assert all(
        splits.get(text, is_held_out) == is_held_out
        for text, is_held_out in split(more, moved, share=0.1)
    )


@pytest.mark.parametrize(("length", "stretches"), [(2, 1), (30, 1), (500_000, 5), (3_000_000, 16)])
def test_a_single_file_has_stretches_held_out(tmp_path, length, stretches):
    text = ("0123456789" * length)[:length]
    (tmp_path / "a.txt").write_text(text)
    pieces = split(tmp_path / "a.txt")
    assert "".join(piece for piece, _ in pieces) == text
    held_out = [piece for piece, is_held_out in pieces if is_held_out]
    assert len(held_out) == stretches
    assert sum(map(len, held_out)) == pytest.approx(0.02 * length, abs=1)
    assert not pieces[0][1]


def test_one_character_cannot_be_split(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(UserError, match=r"a\.txt"):
        split(tmp_path / "a.txt")


def test_an_empty_file_among_others_is_harmless(tmp_path, jsonl):
    (tmp_path / "empty.txt").touch()
    assert split(tmp_path / "empty.txt", jsonl) == split(jsonl)
