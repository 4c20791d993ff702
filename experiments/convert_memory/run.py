"""Peak resident memory of `kimijax export` and `kimijax import` on a checkpoint of 4.9 GB.

Usage: python run.py SCRATCH_DIR. Making the checkpoint takes 12 GB of memory; the disk needs 16 GB.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

# The embedding takes 2.0 GB, and each of the three stacks of experts 0.8 GB.
MODEL = {
    "vocab_size": 245_760,
    "width": 2048,
    "layers": 4,
    "pattern": ["mla"],
    "mlp": {"hidden": 8192},
    "moe": {"experts": 32, "top_k": 4, "hidden": 1024},
    "tie_embeddings": True,
}


def make_run(path: Path) -> None:
    """Save random weights as the trainer would."""
    from kimijax import checkpoint, params
    from kimijax.config.base import validate
    from kimijax.models import LanguageModel
    from kimijax.train import RunConfig, RunFolder, RunRecord

    config, folder = validate(RunConfig, {"model": MODEL}), RunFolder(path)
    folder.write_setup(config, None)
    folder.write_record(RunRecord("finished", 0, 0, 0.0))
    writer = checkpoint.Writer(folder.checkpoints)
    writer.save(1, {}, weights=params.arrays(LanguageModel.create(config.model)))
    writer.close()


def measure(verb: str, source: Path, out: Path, *options: str) -> None:
    began = time.perf_counter()
    command = [sys.executable, "-m", "kimijax", verb, str(source), "--out", str(out), *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    written = sum(file.stat().st_size for file in out.rglob("*"))
    print(
        f"{verb} {source.name} {' '.join(options)}: wrote {written / 1e9:.2f} GB, "
        f"peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {usage.ru_utime + usage.ru_stime:.0f} s of "
        f"CPU, {time.perf_counter() - began:.0f} s in all",
        flush=True,
    )


def main(scratch: Path) -> None:
    scratch.mkdir(parents=True)
    trained, exported, imported = (scratch / name for name in ("trained", "exported", "imported"))
    # In its own process, since a child's peak starts from its parent's.
    subprocess.run([sys.executable, __file__, "--make", trained], check=True)
    measure("export", trained, exported, "--no-verify")
    measure("import", exported, imported)
    shutil.rmtree(trained)
    measure("export", imported, scratch / "again", "--no-verify", "--dtype", "bfloat16")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    (make_run if sys.argv[1] == "--make" else main)(Path(sys.argv[-1]))
