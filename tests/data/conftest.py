import json
import random

import pytest

WORDS = ["the", "of", "ladder", "rung", "expert", "路由", "naïve", "Δ", "loss", "==", "3.14", "🙂"]
WORDS += ["token's\n\n", "    return"]


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("KIMIJAX_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def documents():
    """A thousand different documents of a few dozen words."""
    rng = random.Random(0)
    return [f"{n}: " + " ".join(rng.choices(WORDS, k=rng.randint(1, 60))) for n in range(1000)]


@pytest.fixture(scope="session")
def write_jsonl():
    def write(path, texts, field="text"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts))
        return path

    return write


@pytest.fixture(scope="session")
def jsonl(tmp_path_factory, documents, write_jsonl):
    return write_jsonl(tmp_path_factory.mktemp("text") / "documents.jsonl", documents)
