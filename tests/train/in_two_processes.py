"""What test_hosts.py checks from inside two processes of two devices each, which start only once.

Usage: in_two_processes.py COORDINATOR PROCESS_ID CONFIG FINISHED_RUN SCRATCH
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import kimijax
from kimijax import checkpoint, params
from kimijax.config.mesh import MeshConfig
from kimijax.data import Batch, open_corpus, shards
from kimijax.errors import DamagedError, UserError
from kimijax.export import score_model
from kimijax.runtime import distributed
from kimijax.storage.files import exclusive
from kimijax.train import RunFolder, load_run_config, train
from kimijax.train.sharded_batch import own_rows, to_devices


def check_shares():
    everything = np.arange(16 * 4, dtype=np.int32).reshape(16, 4)
    for sizes, rows in [({"data": 4}, 8), ({"fsdp": 2, "context": 2}, 8), ({"context": 4}, 16)]:
        for microbatches in (1, 2):
            with jax.set_mesh(MeshConfig(**sizes).build()):
                own = everything[own_rows(16, microbatches)]
                placed = to_devices(Batch(*[own] * 5), microbatches).tokens
            assert len(own) == rows and placed.shape == (microbatches, 16 // microbatches, 4)
            for shard in placed.addressable_shards:
                expected = everything.reshape(placed.shape)[shard.index]
                np.testing.assert_array_equal(shard.data, expected)


def check_tokenizing_once(config, scratch):
    with (
        mock.patch.dict("os.environ", KIMIJAX_CACHE=str(scratch / "cache")),
        mock.patch.object(shards, "write_shards", wraps=shards.write_shards) as write_shards,
    ):
        distributed.all_gather("both are ready")
        open_corpus(config.data)
    assert sum(distributed.all_gather(write_shards.call_count)) == 2  # each side once


def check_refusals(config, scratch, number):
    holder = exclusive(scratch / "busy") if number == 0 else contextlib.nullcontext()
    with holder, pytest.raises(UserError, match="in use by another process"):
        train(config, scratch / "busy")
    with pytest.raises(UserError, match="same --out"):
        train(config, scratch / f"private-{number}")
    for changes, message in [
        ({"seed": number}, "seed is 0 in process 0 and 1 in process 1"),
        ({"data.sources": str(scratch / "absent")} if number else {}, "absent: no such file"),
        ({"mesh.data": 2}, "process"),
    ]:
        with pytest.raises(UserError, match=message):
            train(config.override(changes), scratch / "refused")
    assert not (scratch / "refused").exists()


def check_divergence(config, scratch):
    split = {"mesh": {"fsdp": 2, "tensor": 2}, "train.microbatches": 2}
    record = train(config.override(split | {"train.max_loss": 1}), scratch / "diverged")
    assert (record.status, record.step) == ("diverged", 1)


def check_reading(config, finished):
    assert train(config, finished.path) == finished.record()
    score = score_model(finished.path, mesh=MeshConfig(fsdp=4).build())
    assert score.loss == pytest.approx(finished.record().loss, abs=1e-5)
    head = params.arrays(kimijax.load(finished.path, mesh={"fsdp": 4}))["head"]
    assert sum(shard.data.size for shard in head.addressable_shards) == head.size // 2


def check_saving(finished, scratch):
    model = kimijax.load(finished.path, mesh={"fsdp": 4})
    out = kimijax.save(model, scratch / "saved", like=finished.path)
    again, _ = kimijax.load_matching(out, model.config, match="exact", mesh={"fsdp": 4})
    for one, other in zip(*map(jax.tree.leaves, (again, model)), strict=True):
        for shards_of_both in zip(one.addressable_shards, other.addressable_shards, strict=True):
            np.testing.assert_array_equal(*(shard.data for shard in shards_of_both))
    with pytest.raises(UserError, match="already exists"):
        kimijax.save(model, out)


def check_damage_to_one_process(scratch):
    """The first reads only sound shards, and must learn that the checkpoint is of no use."""
    placement = jax.NamedSharding(MeshConfig(fsdp=4).build(), jax.P("fsdp"))
    whole = np.arange(4 * 2**12, dtype=np.float32).reshape(4, -1)
    weights = {"w": jax.make_array_from_callback(whole.shape, placement, whole.__getitem__)}
    writer = checkpoint.Writer(scratch / "checkpoints")
    writer.save(1, {}, weights=weights)
    writer.wait()
    writer.close()
    checkpoint.restore(scratch / "checkpoints/1", "weights", weights)
    files = (scratch / "checkpoints/1/weights/ocdbt.process_1/d").iterdir()
    distributed.on_primary(lambda: flip_in(max(files, key=lambda file: file.stat().st_size)))
    with pytest.raises(DamagedError):
        checkpoint.restore(scratch / "checkpoints/1", "weights", weights)


def flip_in(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content)


if __name__ == "__main__":
    coordinator, number = sys.argv[1], int(sys.argv[2])
    config_file, finished, scratch = map(Path, sys.argv[3:])
    distributed.join(coordinator, 2, number)
    config = load_run_config(config_file)
    with distributed.abort_on_error():
        check_shares()
        check_damage_to_one_process(scratch)
        check_tokenizing_once(config, scratch)
        check_refusals(config, scratch, number)
        check_divergence(config, scratch)
        check_reading(config, RunFolder(finished))
        check_saving(RunFolder(finished), scratch)
