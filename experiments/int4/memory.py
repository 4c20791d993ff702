"""Peak resident memory of exporting and decoding a model whose experts take 2.4 GB in float32.

Usage: python memory.py SCRATCH_DIR. Making the checkpoint takes 6 GB of memory, and 3 GB of disk.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

MODEL = {
    "vocab_size": 257,
    "width": 1024,
    "layers": 3,
    "dense_layers": 0,
    "pattern": ["mla"],
    "mixers": {"mla": {"heads": 4}},
    "mlp": {"hidden": 1024},
    "moe": {"experts": 64, "top_k": 4, "hidden": 1024, "quantize": "int4"},
}


def make_run(path: Path) -> None:
    """Save random weights as the trainer would."""
    from kimijax import checkpoint, params
    from kimijax.config.base import validate
    from kimijax.data import load_tokenizer
    from kimijax.models import LanguageModel
    from kimijax.train import RunConfig, RunFolder, RunRecord

    config, folder = validate(RunConfig, {"model": MODEL}), RunFolder(path)
    folder.write_setup(config, load_tokenizer("bytes"))
    folder.write_record(RunRecord("finished", 0, 0, 0.0))
    writer = checkpoint.Writer(folder.checkpoints)
    writer.save(1, {}, weights=params.arrays(LanguageModel.create(config.model)))
    writer.close()


def measure(verb: str, source: Path, *options: str | Path) -> None:
    command = [sys.executable, "-m", "kimijax", verb, source, *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {verb} {source}")
    peak, seconds = usage.ru_maxrss * 1024 / 1e9, usage.ru_utime + usage.ru_stime
    print(f"| {verb} {source.name} | {peak:.2f} GB | {seconds:.0f} s |", flush=True)


def main(scratch: Path) -> None:
    scratch.mkdir(parents=True)
    trained, exported = scratch / "trained", scratch / "exported"
    # In its own process, since a child's peak starts from its parent's.
    subprocess.run([sys.executable, __file__, "--make", trained], check=True)
    measure("export", trained, "--out", exported, "--dtype", "bfloat16", "--no-verify")
    print(f"{sum(file.stat().st_size for file in exported.iterdir()) / 1e9:.2f} GB written")
    for source in (trained, exported):
        measure("generate", source, "--prompt", "Once", "--max-tokens", "4")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    (make_run if sys.argv[1] == "--make" else main)(Path(sys.argv[-1]))
