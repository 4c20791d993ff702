"""Planning a study and writing a report open corpora, and must not wait for heavy libraries."""

import subprocess
import sys

PROGRAM = """
import sys
import kimijax.data, kimijax.data.chat, kimijax.storage.integrity, kimijax.storage.gcs

on_demand = {"bs4", "chardet", "datasets", "huggingface_hub", "jinja2", "PIL", "pyarrow", "rich"}
assert not on_demand & sys.modules.keys(), on_demand & sys.modules.keys()
corpus = kimijax.data.open_corpus(kimijax.data.DataConfig(sources=sys.argv[1], tokenizer="bpe:260"))
assert corpus.fingerprint and corpus.tokenizer.fingerprint and corpus.token_bytes.any()
assert not {"flax", "grain", "jax", "orbax"} & sys.modules.keys()
"""


def test_opening_a_corpus_imports_no_jax(tmp_path):
    (text := tmp_path / "numbers.txt").write_text(" ".join(map(str, range(5000))))
    subprocess.run([sys.executable, "-c", PROGRAM, text], check=True)
