"""Hub data sets, through the Hub's own client and a server on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest
from huggingface_hub import constants

from kimijax.data import DataConfig, Source, open_corpus, read_documents
from kimijax.data.sources import hub
from kimijax.errors import UserError

pytest.importorskip("datasets")

NAME = "hf://datasets/owner/name"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, state = urllib.parse.unquote(urllib.parse.urlparse(self.path).path), self.server
        commit = hashlib.sha1(repr(state.files).encode()).hexdigest()
        hashes = {
            name: hashlib.sha1(text.encode()).hexdigest() for name, text in state.files.items()
        }
        name, headers = path.partition(f"/resolve/{commit}/")[2], {"X-Repo-Commit": commit}
        if "/owner/name" not in path or (name and name not in state.files):
            return self.send_error(404)
        if state.refuses(path):
            return self.send_error(403)
        if name:
            body, headers["ETag"] = state.files[name], f'"{hashes[name]}"'
            state.fetched.add(name)
        elif "/tree/" in path:
            entries = (
                {"path": n, "size": len(t), "oid": hashes[n]} for n, t in state.files.items()
            )
            body = json.dumps([{"type": "file", **entry} for entry in entries])
        else:
            state.revision = path.partition("/revision/")[2]
            body = json.dumps({"id": "owner/name", "sha": commit})
        self.send_response(200)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.refuses = set(), lambda path: False
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub.resolve.cache_clear()
        yield server
        server.shutdown()


def repository(*names, card=""):
    """Each file holds its own name."""
    files = {name: json.dumps({"text": name}) if ".json" in name else name for name in names}
    return files | {"README.md": f"---\n{card or 'license: mit'}\n---\nThe card"}


def read(path=NAME, **keys):
    return list(read_documents(Source(path=path, **keys)))


def test_only_the_files_of_the_split_are_fetched(server, caplog):
    train, valid = "data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"
    server.files = repository(train, valid, "Stories-train.txt", "Stories-valid.txt")
    assert read() == [train]
    assert server.fetched == {train, "README.md"} and valid in caplog.text
    assert read(split="validation") == [valid]
    assert read(f"{NAME}/*.txt") == ["Stories-train.txt"]
    assert read(f"{NAME}/data") == [train]
    assert read(f"{NAME}/**/valid*") == read(f"{NAME}/{valid}") == [valid]
    with pytest.raises(UserError, match=r"'test'.*train, validation"):
        read(split="test")


def test_lists_of_addresses_behind_a_script_are_not_text(server):
    server.files = repository("name.py", "urls/v1.txt")
    with pytest.raises(UserError, match=r"(?s)owner/name: .*name\.py.*subset"):
        read()


CARD = """configs:
- {config_name: default, data_files: [{split: train, path: data/*/*}]}
- {config_name: sample-10BT, data_files: [{split: train, path: sample/10BT/*}]}
- {config_name: sample-100BT, data_files: [{split: train, path: sample/100BT/*}]}
- {config_name: dump, data_files: data/dump/*}"""


def test_subsets_that_may_repeat_each_other_are_not_pooled(server):
    whole, small, large = "data/dump/0.jsonl", "sample/10BT/0.jsonl", "sample/100BT/0.jsonl"
    server.files = repository(whole, small, large, card=CARD)
    assert read() == read(f"{NAME}/data") == [whole]
    assert read(subset="sample-10BT") == read(f"{NAME}/sample/10BT") == [small]
    with pytest.raises(UserError, match=r"name/sample .*sample-10BT, sample-100BT"):
        read(f"{NAME}/sample")
    assert read(f"{NAME}/sample/**") == [large, small]
    with pytest.raises(UserError, match=r"'sample-1BT'.*sample-10BT"):
        read(subset="sample-1BT")


def test_a_revision_may_have_slashes(server):
    server.files = repository("default/train/0000.jsonl", "default/test/0000.jsonl")
    assert read(f"{NAME}@refs/convert/parquet/default") == ["default/train/0000.jsonl"]
    assert server.revision == "refs/convert/parquet"


def test_a_new_commit_with_the_same_files_is_not_tokenized_again(server, jsonl, monkeypatch):
    server.files = repository() | {"train.jsonl": jsonl.read_text()}
    before = open_corpus(DataConfig(sources=NAME)).fingerprint
    server.files["README.md"] += ", edited"
    hub.resolve.cache_clear()
    monkeypatch.delattr("kimijax.data.sources.files.read_file")
    assert open_corpus(DataConfig(sources=NAME)).fingerprint == before


def test_a_data_set_is_complete_or_refused(server):
    server.files = repository("train-0.jsonl", "train-1.jsonl")
    for refuses in (lambda path: "train-1" in path, lambda path: True):
        server.refuses = refuses
        hub.resolve.cache_clear()
        with pytest.raises(UserError, match=r"owner/name .*hf auth login"):
            read()
    server.refuses = lambda path: False
    assert read() == ["train-0.jsonl", "train-1.jsonl"]
    server.refuses = lambda path: True
    hub.resolve.cache_clear()
    assert read() == ["train-0.jsonl", "train-1.jsonl"]


def test_bad_addresses(server):
    server.files = repository()
    with pytest.raises(UserError, match=r"owner/other .*404"):
        read("hf://datasets/owner/other")
    for address in ("hf://name", "hf://owner/name"):
        with pytest.raises(UserError, match="OWNER/NAME"):
            read(address)
