import numpy as np
import pytest

from kimijax.data.media.decode import to_item
from kimijax.train import load_run_config, train
from tests.vision.files import encoded, write_lines


@pytest.fixture(scope="session")
def items():
    """Images and clips of 3 and 4 frames, in patches of 2 pixels, on both sides of the table."""
    rng = np.random.default_rng(0)
    shapes = [(1, 8, 20), (3, 12, 8), (1, 4, 4), (4, 4, 16)]
    return [to_item(rng.integers(256, size=(*shape, 3), dtype=np.uint8), 2) for shape in shapes]


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    """Text about numbers, and pictures in three colours that come once a tenth of it is over."""
    folder, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    (folder / "text.txt").write_text(" ".join(map(str, range(20_000))))
    records = []
    for n in range(120):
        image = rng.integers(60, size=(*rng.integers(3, 9, 2), 3), dtype=np.uint8)
        image[..., n % 3] += 190
        (folder / f"{n}.png").write_bytes(encoded(image))
        records.append({"image": f"{n}.png", "text": ("red", "green", "blue")[n % 3]})
    media = {"sources": str(write_lines(folder / "colours.jsonl", records)), "patches": 32}
    settings = {
        "model": {"width": 32, "layers": 1, "mlp.hidden": 32},
        "model.vision": {"patch_size": 2, "width": 16, "layers": 1, "hidden": 16, "table_size": 3},
        "optimizer": {"lr": 0.01, "schedule.warmup_steps": 5},
        "data": {"sources": str(folder / "text.txt"), "held_out": 0.1},
        "data.vision": media | {"share": 0.5, "start": 0.1},
        "train": {"steps": 200, "batch_size": 8, "seq_len": 32, "eval_tokens": 512},
        "train.eval_every": 20,
        "train.keep_steps": [190],
    }
    return load_run_config("vision", settings)


@pytest.fixture(scope="session")
def seeing(config, tmp_path_factory):
    """The folder of its finished run."""
    train(config, folder := tmp_path_factory.mktemp("seeing"))
    return folder
