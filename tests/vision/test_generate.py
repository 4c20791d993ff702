import json

import numpy as np
import pytest
import scipy.special
from typer.testing import CliRunner

import kimijax
from kimijax.cli import app
from kimijax.data import Source, load_tokenizer, media_prompt
from kimijax.decode import Engine, Request
from kimijax.errors import UserError
from kimijax.export import score_model
from kimijax.patches import Item, pack
from kimijax.train import RunFolder
from tests.vision.files import encoded, picture, write_lines, write_video

TOKENIZER = load_tokenizer("bytes+chat")


def run(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"]).stdout)


def coloured(channel):
    image = np.random.default_rng(7).integers(60, size=(6, 5, 3), dtype=np.uint8)
    image[..., channel] += 190
    return encoded(image)


@pytest.fixture(scope="module")
def model(seeing):
    return kimijax.load(seeing)


def test_generate_captions_a_file(seeing, tmp_path):
    for channel, name in enumerate(("red", "green", "blue")):
        (file := tmp_path / f"{channel}.png").write_bytes(coloured(channel))
        assert run("generate", seeing, "--media", file, "--temperature", 0)["text"] == name


def test_eval_repeats_the_runs_scores_and_needs_the_right_picture(seeing, tmp_path):
    *_, row = RunFolder(seeing).metrics()
    again = run("eval", seeing)
    for name in ("loss", "vision_loss", "accuracy"):
        assert again[name] == pytest.approx(row[f"eval_{name}"], abs=1e-5)
    for channel in range(3):
        (tmp_path / f"{channel}.png").write_bytes(coloured(channel))
    records = [{"image": f"{channel}.png", "text": "green"} for channel in (0, 1, 2, 1)]
    score = run("eval", seeing, "--media", write_lines(tmp_path / "a.jsonl", records))
    assert (score["accuracy"], score["tokens"]) == (0.5, 4 * len("\ngreen."))
    (tmp_path / "2.png").unlink()
    with pytest.raises(UserError, match=r"line 3: 2\.png: (?!.*bad_files)"):
        score_model(seeing, media=[Source(path=str(tmp_path))])


def test_decoding_equals_the_forward_pass_and_the_prefix_cache_tells_media_apart(model, tmp_path):
    engine = Engine(model, max_length=96, slots=2, chunk=8)
    video = write_video(tmp_path / "v.mkv", [picture(n, 4, 8) for n in range(3)], rate=2)
    reused = []
    for seed in (0, 1, 0):
        (image := tmp_path / "a.png").write_bytes(encoded(picture(seed, 8, 20)))
        tokens, media = media_prompt([video, "and", image], TOKENIZER, model.config.vision)
        tokens = tokens[:-2]  # so that the token which is left to decoding is a placeholder
        [done] = engine.generate([Request(tokens, max_tokens=3, seed=0, media=media)])
        logits = model(np.array([tokens + done.tokens]), media=pack([media], model.config.vision))
        logprobs = scipy.special.log_softmax(np.asarray(logits.logits)[0, -4:-1], -1)
        np.testing.assert_allclose(done.logprobs, logprobs[range(3), done.tokens], atol=1e-4)
        reused.append(done.cached)
    assert 0 == reused[0] < reused[1] <= media[1][0] < reused[2]


def test_media_that_do_not_fit_are_refused(model):
    item = Item(np.zeros((1, 2, 4, 12), np.uint8))
    mistakes = [[(3, item)], [(0, item), (1, item)], [(0, Item(item.pixels[..., :3]))], ["a.png"]]
    engine = Engine(model, max_length=96, slots=2, chunk=8)
    errors = [done.error for done in engine.generate(Request([1] * 4, media=m) for m in mistakes)]
    assert ["overlap" in error for error in errors] == [True, True, False, False]
    assert all("media_prompt" in error for error in errors[2:])
