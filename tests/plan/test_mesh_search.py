import logging
import math
from types import SimpleNamespace

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimijax.config.mesh import MeshConfig
from kimijax.errors import UserError
from kimijax.plan.hlo_collectives import Total, in_program
from kimijax.plan.mesh_search import Machine, Planner, choose, mesh_for
from kimijax.train import load_run_config
from pallas_kernels.hardware import chips

TINY = load_run_config("tiny", {"model.vocab_size": 257})
H100_NODES = Machine(32, memory=63e9, near=8)


def test_a_small_model_is_plain_data_parallel():
    assert choose(TINY, Machine(8, memory=16e9)) == (MeshConfig(data=8), 1, "none")


def test_a_large_model_is_split_and_its_tokens_stay_in_the_node():
    config = load_run_config("kimi-linear")
    layout = choose(config, H100_NODES)
    assert layout.mesh == MeshConfig(data=1, fsdp=4, expert=8)
    planner = Planner(config, H100_NODES)
    assert not planner.excess(layout)
    assert planner.excess(layout._replace(microbatches=layout.microbatches // 2))


def test_what_the_user_sets_is_kept():
    config = TINY.override({"mesh.tensor": 2, "train.microbatches": 2})
    assert choose(config, Machine(8, memory=1)) == (MeshConfig(data=4, tensor=2), 2, "none")


def test_only_the_data_axis_spans_slices():
    slices = Machine(128, memory=34e9, slices=2)
    assert choose(load_run_config("kimi-linear"), slices).mesh.data % 2 == 0
    with pytest.raises(UserError, match=r"only mesh\.data spans"):
        choose(load_run_config("kimi-linear", {"mesh.fsdp": 128}), slices)


def test_idle_devices_are_reported(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("kimijax"), "propagate", True)
    assert math.prod(mesh_for(TINY, 7).to_raw().values()) == 4
    assert "only 4 devices will be used" in caplog.text
    mesh_for(TINY.override({"mesh.data": 2}), 8)
    assert "only 2 of the 8 devices" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mesh.tensor": 8}, r"model\.mixers\.kda \(4\).* 8 .*mesh\.tensor"),
        ({"mesh.fsdp": 16}, r"mesh\.fsdp=16 .*16.* 8\b"),
        ({"mesh.data": 8, "train.microbatches": 2}, r"batch_size / train\.microbatches \(4\)"),
        ({"mesh.context": 8, "train.seq_len": 100}, r"train\.seq_len \(100\)"),
        ({"mesh.expert": 8, "model.moe.experts": 6}, r"number of experts \(6\)"),
        ({"mesh.expert": 3}, r"number of experts \(8\)"),
    ],
)
def test_an_impossible_mesh_is_refused_with_some_that_work(changes, cause):
    config = TINY.override(changes)
    with pytest.raises(UserError, match=cause) as refusal:
        mesh_for(config, 8)
    offers = str(refusal.value).split("\n  ")[1:]
    assert len(offers) == 3
    for offer in offers:
        sizes = {key[5:]: int(size) for key, size in (x.split("=") for x in offer.split(", "))}
        chosen = mesh_for(config.override({"mesh": MeshConfig(**sizes).to_raw()}), 8)
        assert math.prod(chosen.to_raw().values()) == 8


@settings(max_examples=25)
@given(st.integers(1, 48), st.integers(1, 24), st.sampled_from([1e6, 1e8, math.inf]))
def test_a_chosen_layout_always_divides_the_batch(devices, batch, memory):
    mesh, microbatches, _ = choose(
        TINY.override({"train.batch_size": batch}), Machine(devices, memory)
    )
    assert batch % (microbatches * mesh.data * mesh.fsdp * mesh.expert) == 0
    assert math.prod(mesh.to_raw().values()) <= devices


PROGRAM = """
%below_ten (i: s32[]) -> pred[] {
  %ten = s32[]{:T(128)} constant(10)
}

%body (x: bf16[4,8]) -> bf16[4,8] {
  %x = bf16[4,8]{1,0} parameter(0)
  %start = (bf16[4,8], bf16[16,8]) all-gather-start(%x), replica_groups=[2,4]<=[8], dimensions={0}
  %done = bf16[16,8] all-gather-done(%start)
  ROOT %back = bf16[4,8] reduce-scatter(%done), replica_groups={{0,1,2,3},{4,5,6,7}}
}

ENTRY %main (y: f32[100]) -> f32[100] {
  %y = f32[100]{0} parameter(0)
  %a = bf16[4,8] while(%y), condition=%below_ten, body=%body
  %b = bf16[4,8] while(%y), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %sum = f32[100] all-reduce(%y), replica_groups=mesh['data'=2,'fsdp'=4] {'data'}
}
"""


def test_collectives_are_counted_through_loops():
    assert in_program(PROGRAM, 8) == {
        "all-gather": Total(13, 13 * 3 * 64),
        "reduce-scatter": Total(13, 13 * 3 * 64),
        "all-reduce": Total(1, 400),
    }


@pytest.mark.parametrize("kind", ["NVIDIA L40S", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"])
def test_a_device_reports_its_own_memory(kind, monkeypatch):
    devices = [
        SimpleNamespace(platform="gpu", device_kind=kind, memory_stats={"bytes_limit": limit}.copy)
        for limit in (9e9, 8e9)
    ]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    assert Machine.here() == Machine(2, memory=8e9, near=8)
    assert chips.find(kind) is None


@pytest.mark.parametrize("variable", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_plan_takes_the_share_of_a_gpu_that_jax_would(variable, monkeypatch):
    h100 = [SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3")]
    assert (Machine.of(h100).memory > 0.75 * 85e9) == (jax.__version_info__ >= (0, 12, 1))
    monkeypatch.setenv(variable, "0.5")
    assert Machine.of(h100).memory == 0.5 * 85e9
