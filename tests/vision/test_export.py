import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kimijax
from kimijax import params
from kimijax.data import load_tokenizer
from kimijax.data.media.decode import Media, decode
from kimijax.data.media.store import render
from kimijax.errors import UserError
from kimijax.export import export_model, import_model, open_model, verify
from kimijax.export.expectation import expectation
from kimijax.export.hf.config import Fields
from kimijax.export.hf.families import family_for, family_of
from kimijax.models import LanguageModel
from kimijax.patches import pack
from kimijax.train import load_run_config
from tests.export import zoo
from tests.vision.files import picture

torch, transformers, _ = map(pytest.importorskip, ("torch", "transformers", "torchvision"))
check = runpy.run_path(str(verify._SCRIPT))["check"]

TOWER = {"patch_size": 2, "width": 16, "layers": 2, "heads": 2, "hidden": 24, "table_size": 5}
COMMON = {"vocab_size": 273, "vision": TOWER | {"theta": 90, "image_patches": 500, "fps": 1}}
CASES = {
    "kimi_k25": {"moe.hidden": 16},
    "kimijax_vision": {"layers": 1, "pattern": ["gqa"], "tie_embeddings": True},
}
IMAGES = [picture(0, 9, 14), picture(1, 6, 4)]
VIDEOS = [[picture(n, 4, 10) for n in range(count)] for count in (7, 1)]


def random_weights(config):
    rng = np.random.default_rng(1)
    text = zoo.random_weights(config.override({"vision": None}))
    shapes = {path: x.shape for path, x in params.arrays(LanguageModel(config)).items()}
    return {k: 0.3 * rng.standard_normal(shape, np.float32) for k, shape in shapes.items()} | text


@pytest.fixture(scope="module", params=CASES)
def exported(request, tmp_path_factory):
    root, config = tmp_path_factory.mktemp("case"), zoo.model_config(COMMON | CASES[request.param])
    model = zoo.save_run(root / "run", config, random_weights(config), tokenizer="bytes+chat")
    result = export_model(root / "run", root / "out", verified=False)
    assert (result.model_type, result.auto_class) == (request.param, "AutoModelForImageTextToText")
    return model, root / "out"


def load(folder):
    options = {"trust_remote_code": True}
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    return model, transformers.AutoProcessor.from_pretrained(folder, **options)


def their_inputs(processor):
    image = "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n"
    video = "<|kimi_k25_video_placeholder|>"
    return processor(
        text=f"<|endoftext|>See {image}{video} and {image}{video}That",
        images=list(map(Image.fromarray, IMAGES)),
        videos=list(map(np.stack, VIDEOS)),
        video_metadata=[{"total_num_frames": len(frames), "fps": 1} for frames in VIDEOS],
        return_tensors="pt",
    )


def our_logits(model, tokenizer):
    def shown(kind, frames):
        return decode(Media(kind, "", frames), model.config.vision)

    first, second = ([*shown("image", [IMAGES[n]]), *shown("video", VIDEOS[n])] for n in (0, 1))
    prompt = render(["See ", *first, " and ", *second, "That"], tokenizer, [tokenizer.eos_id])
    assert [len(item.pixels) for _, item in prompt.items] == [1, 4, 3, 1, 1]
    return model(np.array([prompt.tokens]), media=pack([prompt.items], model.config.vision)).logits


def test_logits_agree_from_the_pixels_on_in_both_directions(exported, tmp_path):
    ours, folder = exported
    theirs, processor = load(folder)
    inputs = their_inputs(processor)
    with torch.no_grad():
        found = theirs(**inputs).logits
        np.testing.assert_allclose(our_logits(ours, load_tokenizer("bytes+chat")), found, atol=1e-4)
        # The way back has weights of PyTorch's own making, in the files that transformers writes.
        torch.manual_seed(0)
        for weight in theirs.parameters():
            weight += 0.1 * torch.randn_like(weight)
        changed = theirs(**inputs).logits
    assert (changed - found).abs().max() > 0.1
    theirs.save_pretrained(tmp_path / "saved")
    processor.save_pretrained(tmp_path / "saved")
    import_model(tmp_path / "saved", tmp_path / "run")
    saved = open_model(tmp_path / "run")
    assert saved.config.vision == ours.config.vision
    assert saved.tokenizer().vocab_size == 273
    back = params.with_arrays(ours, params.arrays(saved.model()))  # whose programs are compiled
    np.testing.assert_allclose(our_logits(back, saved.tokenizer()), changed, atol=1e-4)


def test_verification_shows_images_and_clips(exported, tmp_path):
    model, folder = exported
    expected = expectation(model)
    np.savez(tmp_path / "right.npz", **expected)
    np.savez(tmp_path / "wrong.npz", **expected | {"video": expected["video"][::-1]})
    for name, status in {"right": "verified", "wrong": "failed"}.items():
        result = check(str(folder), tmp_path / f"{name}.npz")
        assert verify.judge(result, expected["logits"]).status == status
    zoo.assert_same_weights(kimijax.load(folder), params.arrays(model))


def test_pytorch_generates_with_and_without_a_cache_and_the_card_runs(exported, monkeypatch):
    model, processor = load(exported[1])
    inputs = their_inputs(processor)
    cached, plain = (model.generate(**inputs, max_new_tokens=4, use_cache=c) for c in (True, False))
    assert cached.tolist() == plain.tolist()
    monkeypatch.chdir(exported[1])
    exec(Path("README.md").read_text().split("```python")[1].split("```")[0], scope := {})
    assert type(scope["model"]).__name__ == type(model).__name__


@pytest.mark.slow
def test_four_bit_experts_go_with_a_tower_as_in_the_release(tmp_path):
    config = zoo.model_config(COMMON | {"width": 32, "moe.hidden": 32, "mixers.mla.q_rank": 10})
    zoo.save_run(tmp_path / "run", config, random_weights(config), tokenizer="bytes+chat")
    exported = export_model(tmp_path / "run", tmp_path / "out", quantize="int4")
    assert (exported.model_type, exported.verification.status) == ("kimi_k25", "verified")
    back = open_model(tmp_path / "out").config
    assert (back.moe.quantize, back.vision) == ("int4", config.vision)


def test_a_tower_without_time_takes_our_class_and_other_towers_are_refused():
    config = zoo.model_config(COMMON | {"vision.time_embedding": False})
    family = family_for(config)
    assert family.model_type == "kimijax_vision"
    settings = family.write(config)
    assert not family.read(Fields(settings, "x")).vision.time_embedding
    settings["vision_config"]["merge_kernel_size"] = [4, 4]
    with pytest.raises(UserError, match=r"vision_config\.merge_kernel_size"):
        family.read(Fields(settings, "x"))


def test_the_published_config_reads_as_the_preset():
    path = Path(__file__).parents[3] / "shared/reference/published-models.json"
    if not path.exists():
        pytest.skip("../shared is not beside the repository")
    fields = Fields(json.loads(path.read_text())["models"]["Kimi-K2.5"]["config"], "config.json")
    assert family_of(fields).read(fields) == load_run_config("kimi-k2.5").model


@pytest.mark.slow
def test_kimi_k25s_layout_with_int4_experts(tmp_path):
    config = zoo.model_config(COMMON | {"width": 32, "moe": {"hidden": 32, "quantize": "int4"}})
    model = zoo.save_run(tmp_path / "run", config, random_weights(config), tokenizer="bytes+chat")
    folder = export_model(tmp_path / "run", tmp_path / "out", verified=False).out
    np.savez(tmp_path / "expected.npz", **(expected := expectation(model)))
    result = check(folder, tmp_path / "expected.npz")
    assert verify.judge(result, expected["logits"]).status == "verified"

    settings = zoo.read_json(folder / "config.json")  # the release has it beside the text model's
    settings["text_config"]["quantization_config"] = settings.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(settings))
    packed = [params.arrays(open_model(x).for_decoding()) for x in (folder, tmp_path / "run")]
    assert any(path.endswith("experts.up.words") for path in packed[0])
    np.testing.assert_equal(*({k: np.asarray(x) for k, x in each.items()} for each in packed))
