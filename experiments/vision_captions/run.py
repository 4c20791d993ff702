"""Train the `vision` preset and the two models of clips, and score each on all its test data."""

import base64
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from kimijax.data import Source
from kimijax.data.media import fashion
from kimijax.export import score_model
from kimijax.runtime.process import reuse_cpu_memory
from kimijax.train import load_run_config, train


def data_url(frame: np.ndarray) -> str:
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def caption_accuracy(run: Path, images: list[str], names: list[str]) -> float | None:
    with tempfile.TemporaryDirectory() as folder:
        records = ({"image": x, "text": name} for x, name in zip(images, names, strict=True))
        (file := Path(folder, "test.jsonl")).write_text("\n".join(map(json.dumps, records)))
        return score_model(run, media=[Source(path=str(file))]).accuracy


def main(out: Path) -> None:
    reuse_cpu_memory()
    train(load_run_config("vision"), out / "captions")
    tests = [document.parts for document in fashion.captions() if document.held_out]
    images, names = [data_url(image.content[0]) for image, _ in tests], [name for _, name in tests]
    shuffled = [images[n] for n in np.random.default_rng(0).permutation(len(images))]
    for label, shown in {"Captions": images, "Captions, images shuffled": shuffled}.items():
        print(f"| {label} | {caption_accuracy(out / 'captions', shown, names):.1%} |")
    for name, timed in {"clips": True, "clips-without-time": False}.items():
        settings = {"model.vision.time_embedding": timed}
        record = train(
            load_run_config(Path(__file__).with_name("clips.yaml"), settings), out / name
        )
        print(f"| {name} | {record.accuracy:.1%} |")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/vision_captions"))
