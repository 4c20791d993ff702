"""`kimijax generate`, against transformers' `generate`."""

import json

import pytest
from typer.testing import CliRunner

from kimijax.cli import app
from kimijax.errors import UserError
from kimijax.runtime import process

PROMPT = "The capital of France is"
GREEDY = "--prompt", PROMPT, "--temperature", 0, "--max-tokens", 24


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.setattr(process, "reuse_cpu_memory", lambda: None)

    def run(*arguments):
        words = ["generate", *map(str, arguments)]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3-plain", "kimi_linear-plain", "kimijax-k3"])
def test_greedy_tokens_are_those_of_transformers(name, case, generate, pytorch):
    ours = json.loads(generate(case(name).run, *GREEDY, "--json"))
    assert ours["tokens"] == pytorch("greedy", case(name).folder, PROMPT, 24)["tokens"]


@pytest.mark.exhaustive
def test_a_real_model_says_what_it_says_in_transformers(generate, pytorch):
    from kimijax.export import open_model

    folder = open_model("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    ours = json.loads(generate(folder, *GREEDY, "--json"))
    assert {key: ours[key] for key in ("tokens", "text")} == pytorch("greedy", folder, PROMPT, 24)
    assert "Paris" in ours["text"]


def test_text_streams_alike_from_a_run_an_export_and_a_file(case, generate, tmp_path):
    llama, flags = case("llama-plain"), ("--seed", 3, "--top-k", 40, "--max-tokens", 40)
    whole = json.loads(generate(llama.run, "--prompt", "é\nb", *flags, "--json"))
    assert (whole["prompt_tokens"], len(whole["logprobs"])) == (4, len(whole["tokens"]))
    (tmp_path / "prompt.txt").write_bytes("é\r\nb".encode("utf-8-sig"))
    printed = generate(llama.folder, "--prompt-file", tmp_path / "prompt.txt", *flags)
    assert printed == whole["text"].replace("\r\n", "\n") + "\n"
    stop = next(character for character in whole["text"][5:] if character.isalnum())
    cut = json.loads(generate(llama.run, "--prompt", "é\nb", *flags, "--stop", stop, "--json"))
    assert (cut["text"], cut["finish"]) == (whole["text"].partition(stop)[0], "stop")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--prompt .*--prompt-file"),
        (["--prompt", ""], "prompt .*text"),
        (["--prompt", "\udcff"], "UTF-8"),
        (["--prompt", "a" * 5000], "5,000 .*--max-length 5100"),
        (["--prompt", "abc", "--max-length", 50], r" 50\..*--max-length"),
        (["--prompt", "abc", "--max-tokens", 10**11], "cache .*1 x "),
        (["--prompt", "abc", "--max-tokens", 0], "max_tokens .*0"),
        (["--prompt", "abc", "--temperature", -1], "temperature .*-1"),
        (["--prompt", "abc", "--set", "seed=1"], "mesh"),
    ],
)
def test_mistakes_are_named(flags, message, case, generate):
    with pytest.raises(UserError, match=message):
        generate(case("llama-plain").folder, *flags)
