import base64
import gzip
import io
import json
import math
import shutil
import tarfile

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kimijax.config.base import validate
from kimijax.config.vision import PatchConfig
from kimijax.data import DataConfig, load_tokenizer, open_corpus
from kimijax.data.config import VisionData
from kimijax.data.media import fashion, store
from kimijax.data.media.corpus import MediaCorpus, StageRange
from kimijax.errors import DamagedError, UserError
from tests.vision.files import captioned, encoded, picture, write_lines, write_video

TOKENIZER = load_tokenizer("bytes+chat")
PAD = TOKENIZER.control_ids["<|media_pad|>"]
IMAGES = [encoded(picture(n, 4, 8)) for n in range(6)]
IMAGE = "<|media_begin|>image<|media_content|><|media_pad|><|media_pad|><|media_end|>\n"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMIJAX_CACHE", str(tmp_path / ".cache"))


def corpus_of(source, seq_len=48, text=None, tokenizer="bytes+chat", **vision):
    vision = {"sources": source, "share": 1, **vision}
    settings = {"tokenizer": tokenizer, "vision": vision, **({"sources": text} if text else {})}
    data = validate(DataConfig, settings)
    return MediaCorpus(open_corpus(data), data, PatchConfig(patch_size=2), seq_len)


def documents(corpus, source=0):
    tokens = corpus.stores[source].tokens
    stream = tokens.read(0, len(tokens))["id"]
    return TOKENIZER.decode(stream).split("<|endoftext|>")[1:-1]


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def test_every_format_gives_the_same_corpus(tmp_path):
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    texts = [f"café {n}" for n in range(6)]
    pairs = list(enumerate(zip(IMAGES, texts, strict=True)))
    for n, image in enumerate(IMAGES):
        (tmp_path / f"{n}.png").write_bytes(image)
    url = "data:image/png;base64,{}".format
    rows = [{"image": {"bytes": image, "path": None}, "text": text} for _, (image, text) in pairs]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    lines = {
        "paths": [{"image": f"{n}.png", "text": text} for n, (_, text) in pairs],
        "folder": [{"file_name": f"{n}.png", "text": text} for n, (_, text) in pairs],
        "parts": [
            {"content": [{"type": "image", "image": url(base64.b64encode(image).decode())}, text]}
            for _, (image, text) in pairs
        ],
    }
    files = [write_lines(tmp_path / f"{name}.jsonl", records) for name, records in lines.items()]
    windows = tmp_path / "windows.jsonl"
    windows.write_bytes(files[0].read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    members = {}
    for n, (image, text) in pairs:
        words = (
            (f"d/{n}.txt", text + "\n") if n % 2 else (f"d/{n}.json", json.dumps({"text": text}))
        )
        members |= {f"d/{n}.png": image, words[0]: words[1].encode()}
    files += [windows, tmp_path / "a.parquet", write_tar(tmp_path / "a.tar", members)]
    corpora = list(map(corpus_of, files))
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert documents(corpora[0]) == [IMAGE + text for text in texts]


@pytest.mark.parametrize("file", ["pixels", "tokens", "items", "keys", "media.json"])
def test_damage_to_the_store_is_mended_or_refused(tmp_path, file):
    def batch():
        return corpus_of(listing).mixed_reader(StageRange(0, 12), 12)(range(12))

    listing = captioned(tmp_path)
    expected, [path] = batch(), tmp_path.glob(f".cache/media/*/{file}")
    path.write_bytes(bytes(path.stat().st_size))
    if file in ("pixels", "tokens"):
        store._opened.cache_clear()  # as in the next process
        with pytest.raises(DamagedError, match=f"{file}.* {path.parent}, "):
            batch()
        shutil.rmtree(path.parent)
    np.testing.assert_equal(tuple(batch()), tuple(expected))


def test_interleaved_video_is_stamped_and_text_stays_text(tmp_path):
    write_video(tmp_path / "v.mkv", [picture(n, 4, 4) for n in range(5)], rate=2)
    (tmp_path / "a.png").write_bytes(IMAGES[0])
    parts = [{"text": "A <|media_pad|>"}, {"video": "v.mkv"}, {"text": "B"}, {"image": "a.png"}]
    corpus = corpus_of(write_lines(tmp_path / "a.jsonl", [{"content": parts}, {"content": ["C"]}]))
    clip = "<|media_begin|>video<|media_content|><|media_pad|><|media_end|>"
    assert documents(corpus)[0] == f"A <|media_pad|>00:00:00.000{clip}00:00:02.000{clip}B{IMAGE}"
    tokens = corpus.stores[0].tokens.read(0, corpus.stores[0].documents["stop"][0] + 1)
    assert np.sum(tokens["id"] == PAD) == 4
    scored = TOKENIZER.decode(tokens["id"][tokens["scored"]])
    assert scored == "<|endoftext|>A <|media_pad|>B\n<|endoftext|>"


def test_a_bare_pdf_pairs_each_page_with_its_text(tmp_path):
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with PdfPages(tmp_path / "a.pdf") as pdf:
        for word in ("one", "two"):
            figure = Figure(figsize=(0.1, 0.1))
            figure.text(0.1, 0.4, word, size=2)
            pdf.savefig(figure)
    assert [page.rpartition("\n")[2] for page in documents(corpus_of(tmp_path))] == ["one", "two"]


def test_a_bad_file_is_refused_or_skipped_until_it_is_mended(tmp_path, caplog):
    listing = captioned(tmp_path, 6)
    (tmp_path / "2.png").write_bytes(b"broken")
    with pytest.raises(UserError, match=r"line 3: 2\.png .*bad_files=skip"):
        corpus_of(listing)
    assert len(documents(corpus_of(listing, bad_files="skip"))) == 5
    assert caplog.records[-1].args[0] == 1 and "2.png" in caplog.text
    (tmp_path / "2.png").write_bytes(IMAGES[0])
    assert len(documents(corpus_of(listing, bad_files="skip"))) == 6


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"image": "0.png", "caption": "x"}, "line 1 .*'text'.*caption"),
        ({"picture": "0.png", "text": "x"}, "line 1 .*'image'.*picture"),
        (
            {"image": "https://example.invalid/0.png", "text": "x"},
            "line 1: .*https://example.invalid",
        ),
        ({"file_name": 3, "text": "x"}, r"line 1: .* 3\."),
        ({"content": [{"audio": "x"}]}, "line 1: 'content' .*audio"),
        ({"content": ["only words"]}, r"a\.jsonl .*media"),
        ("0.png", "line 1: .*JSON"),
    ],
)
def test_mistaken_records_are_explained(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        corpus_of(write_lines(tmp_path / "a.jsonl", [record]))


def test_mistaken_settings_are_explained(tmp_path):
    listing = captioned(tmp_path, 6)
    with pytest.raises(UserError, match=r"bytes\+chat"):
        corpus_of(listing, tokenizer="bytes")
    with pytest.raises(UserError, match=r" 8 \(train.seq_len\)"):
        corpus_of(listing, seq_len=8).epochs(1)
    with pytest.raises(UserError, match=r"vision: .*150%"):
        corpus_of(listing, share=0.3, start=0.8)
    with pytest.raises(UserError, match=r"0\.png .*\.jsonl"):
        corpus_of(tmp_path / "0.png")


@pytest.mark.parametrize(("seq_len", "patches"), [(16, 64), (33, 8), (200, 64)])
def test_long_documents_are_cut_between_items_and_nothing_is_lost(tmp_path, seq_len, patches):
    for n, image in enumerate(IMAGES):
        (tmp_path / f"{n}.png").write_bytes(image)
    records = [{"content": ["x" * 7 * n, {"images": [f"{n}.png"] * n}, "end"]} for n in range(6)]
    corpus = corpus_of(write_lines(tmp_path / "a.jsonl", records), seq_len, patches=patches)
    count = len(corpus.sequences(held_out=False)[0])
    training = corpus.mixed_reader(StageRange(0, count), 1)(range(count))
    batches = [training, *corpus.eval_media(batch_size=3, max_tokens=10**6)]
    assert sum(batch.weights.sum() for batch in batches) == sum(8 * n + 4 for n in range(6))
    assert sum(np.sum(batch.media.places >= 0) for batch in batches) == 2 * 15
    for batch in batches:
        for tokens, places in zip(batch.tokens, batch.media.places, strict=True):
            assert places[places >= 0].tolist() == np.flatnonzero(tokens == PAD).tolist()


@given(
    share=st.integers(0, 100),
    start=st.integers(0, 9),
    rising=st.booleans(),
    total=st.integers(1, 200),
    group=st.integers(1, 9),
)
def test_a_schedule_fixes_the_total_and_bounds_every_stretch(share, start, rising, total, group):
    assume(share * (1 + rising) <= 100 - 10 * start)
    settings = VisionData(sources="x", share=share / 100, start=start / 10, rising=rising)
    counts = np.array([settings.media_among(n, total) for n in range(total + 1)])
    assert counts[-1] == share * total // 100 and counts[total * start // 10] == 0
    assert set(np.diff(counts)) <= {0, 1}
    assert (counts[group:] - counts[:-group] <= math.ceil(group * settings.peak)).all()


def test_arms_see_the_same_sequences_at_other_times_however_they_are_read(tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(3000))))
    listing, seen = captioned(tmp_path / "media"), []
    for start, first in ((0, 9), (0.5, 44), (0.8, 65)):
        corpus = corpus_of(listing, text=text, share=0.1, start=start)
        batch = corpus.mixed_reader(StageRange(3, 80), 8)(range(80))
        is_media = (batch.tokens == PAD).any(1)
        assert is_media.sum() == 8 and is_media.argmax() == first
        assert len(batch.media.owners) == 10 * math.ceil(0.8 / (1 - start) - 1e-9)
        used = (batch.media.places >= 0).any(1)
        assert batch.media.owners[used].tolist() == np.flatnonzero(is_media).tolist()
        alone = corpus.mixed_reader(StageRange(3, 80), 1)([first])
        assert np.array_equal(alone.tokens[0], batch.tokens[first])
        seen.append((batch.tokens[is_media], batch.tokens[~is_media], batch.media.pixels[used]))
    jax.tree.map(np.testing.assert_array_equal, seen[1:], [seen[0]] * 2)
    plain = next(corpus.text.train_batches(seed=3, batch_size=72, seq_len=48))
    assert np.array_equal(plain.tokens, seen[0][1])
    assert not np.array_equal(
        corpus.mixed_reader(StageRange(4, 80), 8)(range(80)).tokens, batch.tokens
    )


def test_fashion_mnist_keeps_its_split_or_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMIJAX_FASHION_MNIST", str(tmp_path))
    with pytest.raises(UserError, match="apt install dataset-fashion-mnist"):
        corpus_of("fashion-mnist")
    images = np.random.default_rng(0).integers(1, 256, (20, 28, 28), np.uint8)
    for split in ("train", "t10k"):
        contents = bytes(16) + images.tobytes(), bytes(8) + bytes(range(10)) * 2
        for kind, content in zip(("images-idx3", "labels-idx1"), contents, strict=True):
            (tmp_path / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
    captions = list(fashion.captions())
    assert [document.held_out for document in captions] == [False] * 20 + [True] * 20
    assert [document.parts[1] for document in captions] == list(fashion.NAMES) * 4
    canvases = [document.parts[0].content[0] for document in captions]
    assert len({canvas.shape for canvas in canvases}) > 5
    assert all(np.count_nonzero(canvas) == 3 * 28 * 28 for canvas in canvases)
    right, left, *_ = (document.parts[0].content for document in fashion.clips())
    assert np.array_equal(right, left[::-1]) and right[0].argmax() < right[3].argmax()
    assert len(documents(corpus_of(["fashion-mnist", "fashion-mnist-clips"]), source=1)) == 8


def test_data_without_vision_keeps_its_name():
    assert "vision" not in DataConfig().to_raw()
