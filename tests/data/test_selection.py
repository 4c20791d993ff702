"""Which files of a folder or a glob are trained on."""

import json

import pytest

from kimijax.cli.train import prepare
from kimijax.data import DataConfig, Source, open_corpus
from kimijax.data.sources.files import list_files, of_one_split
from kimijax.data.splits.texts import SplitText
from kimijax.errors import UserError
from kimijax.storage.integrity import write_record


def fill(folder, names):
    """Each file holds its own name, and files of data are the larger."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps({"text": name}) + "\n" if ".json" in name else f"{name}\n"
        (folder / name).write_text(content * (100 if ".json" in name or ".txt" in name else 1))


def listed(folder, pattern="", **keys):
    files = list_files(Source(path=str(folder / pattern), **keys))
    return [file.relative_to(folder).as_posix() for file in files]


@pytest.mark.parametrize("pattern", ["", "**", "**/*.*"])
@pytest.mark.parametrize(
    ("kept", "left_out"),
    [
        ("data/train.jsonl", "data/test.jsonl data/validation.jsonl"),
        ("wiki.train.txt", "wiki.test.txt wiki.valid.txt"),
        ("wiki.train.tokens", "wiki.test.tokens"),
        ("corpus.jsonl", "eval.jsonl heldout.jsonl held_out.jsonl c4-validation.00001.json"),
        ("corpus.txt", "corpus_val.txt test_set.txt dev/1.txt"),
        ("train/a.md", "test/b.md"),
        ("train.en", "test.en"),
        ("trainset.jsonl", "testData.jsonl valset.jsonl"),
        ("train_10M/a.train", "dev/a.dev test/a.test"),
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl"),
        ("a.jsonl", "a.jsonl.sha256 SHA256SUMS.txt download.py README.md LICENSE.txt run.yaml"),
        ("a.txt", "a.sha256 clean.py README.md"),
        ("dev-tools/gdb.txt latest.txt unit-test-guide.txt", ""),
        ("README.md notes.md test-plan.md test.md", ""),
        ("README.md eval.py model.py tests/test_model.py", ""),
        ("test.jsonl valid.jsonl", ""),
    ],
)
def test_what_is_not_training_data_is_left_out_and_named(tmp_path, caplog, pattern, kept, left_out):
    fill(tmp_path, f"{kept} {left_out}".split())
    assert listed(tmp_path, pattern) == kept.split()
    assert all(name in caplog.text for name in left_out.split())


def test_an_evaluation_split_can_be_asked_for(tmp_path):
    fill(tmp_path, names := ["test.jsonl", "train.jsonl", "valid.jsonl"])
    assert listed(tmp_path, "test.jsonl") == listed(tmp_path, "test*") == ["test.jsonl"]
    assert listed(tmp_path, split="validation") == listed(tmp_path, split="val") == ["valid.jsonl"]
    assert listed(tmp_path, split="all") == names
    with pytest.raises(UserError, match=r"'eval'.*test, train, validation"):
        listed(tmp_path, split="eval")


def test_a_folder_above_the_path_names_no_split(tmp_path):
    fill(tmp_path, ["test/a.jsonl", "test/eval.jsonl"])
    assert listed(tmp_path, "test") == listed(tmp_path, "test/*") == ["test/a.jsonl"]


def test_files_that_a_shell_listed_follow_the_same_rule(tmp_path, jsonl, capsys):
    fill(tmp_path, ["test.jsonl"])
    (tmp_path / "train.jsonl").write_bytes(jsonl.read_bytes())
    prepare(sorted(map(str, tmp_path.iterdir())), tmp_path / "out", as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert result["left_out"] == ["test.jsonl"]
    assert result["fingerprint"] == open_corpus(DataConfig(sources=jsonl)).fingerprint


@pytest.mark.parametrize("pattern", ["", "**/*.*"])
def test_our_own_output_is_never_data(tmp_path, monkeypatch, pattern):
    monkeypatch.setenv("KIMIJAX_CACHE", str(tmp_path / "cache"))
    fill(tmp_path, ["a.txt", "mine/run.json", "runs/one/metrics.jsonl", "cache/b/c.txt"])
    fill(tmp_path, ["report.html", "report/runs.md", "study/results.csv", "export/README.md"])
    for name in ("runs/one/run", "study/study", "export/kimijax", "report/.index"):
        write_record(tmp_path / f"{name}.json", {}, version=1)
    assert listed(tmp_path, pattern) == ["a.txt", "mine/run.json"]


def test_the_first_version_of_the_split_reads_what_it_did(tmp_path):
    fill(tmp_path, ["a.jsonl", "eval.jsonl", "README.md", "get.py", "b.warc"])
    (tmp_path / "c.csv").write_text("text\nrow\n")
    (tmp_path / "d.json").write_text('[{"text": "item"}]')
    old = "".join(text for text, _ in SplitText((Source(path=str(tmp_path)),), 0.02, version=1))
    assert old == "a.jsonl" * 100 + "b.warc\n" + "eval.jsonl" * 100 + "get.py\n"


def test_folders_that_a_shell_has_listed(tmp_path):
    fill(tmp_path, ["train/a.txt", "test/a.txt", "more/valid.jsonl", "tools/a.py", "notes.sha256"])
    kept, left_out = of_one_split([Source(path=str(path)) for path in sorted(tmp_path.iterdir())])
    assert [source.path for source in kept] == [str(tmp_path / "tools"), str(tmp_path / "train")]
    assert sum(map(len, left_out.values())) == 3
