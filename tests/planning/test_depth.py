"""What `plan` projects from two shallow copies of a model, against a simulation of the whole model."""

import json
from dataclasses import replace

import pytest
from planning_models import DECODER

from hsdp_runtime.planning.cluster import Cluster
from hsdp_runtime.planning.report import WORK
from hsdp_runtime.planning.search import Search
from hsdp_runtime.planning.settings import Settings
from hsdp_runtime.planning.workload import load_workload

LLAMA = DECODER | {"model_type": "llama", "num_hidden_layers": 12}
MIXTURE = {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
}
WINDOWS = {"model_type": "gemma2", "sliding_window": 64, "head_dim": 128}


@pytest.fixture
def load(tmp_path):
    def run(changes, **options):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
        return replace(load_workload(str(tmp_path), 512, 1, 1), **options)

    return run


@pytest.mark.parametrize(
    ("changes", "depths"),
    [
        ({}, (5, 6)),
        ({"num_hidden_layers": 8}, None),
        (MIXTURE | {"mlp_only_layers": [0, 1], "num_hidden_layers": 20}, (7, 8)),
        (MIXTURE | {"decoder_sparse_step": 3, "num_hidden_layers": 21}, (6, 9)),
        (MIXTURE | {"mlp_only_layers": [17], "num_hidden_layers": 20}, None),
        (WINDOWS | {"num_hidden_layers": 20}, (6, 8)),
        ({"model_type": "albert", "num_hidden_layers": 20}, None),
    ],
)
def test_the_copies_differ_by_one_period_of_the_layers(load, changes, depths):
    found = load(changes).depths
    assert (found and (found.shallow, found.deeper)) == depths


@pytest.mark.slow
def test_what_auto_spends_is_predicted(load):
    workload, cluster = load({}, seq_len=4096), Cluster(8, 8, 2**31, 0.1, "npu", 1e11, None)
    predicted, simulated = (
        Search(each, cluster, print)._try(Settings(1, 8))
        for each in (workload, replace(workload, depths=None))
    )
    assert simulated.least.peak_bytes < 0.6 * simulated.estimate.peak_bytes
    assert (
        simulated.estimate.peak_bytes <= predicted.estimate.peak_bytes <= 1.1 * simulated.estimate.peak_bytes
    )
    assert simulated.cost <= predicted.cost < cluster.cost(predicted.settings, predicted.least)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("changes", "options", "settings"),
    [
        ({}, {}, Settings(2, 8, shard_over_replicas=True, chunk_loss=True)),
        slow({}, {"micro_batches": 3}, Settings(2, 8, level=1)),
        slow({}, {"seq_len": 4096}, Settings(1, 8, swap_inputs=True, cpu_offload=True)),
        slow({}, {}, Settings(1, 8, swap_optimizer=True)),
        slow({}, {"lora": 8}, Settings(1, 16)),
        slow(MIXTURE | {"mlp_only_layers": [0], "num_hidden_layers": 14}, {}, Settings(1, 8)),
        slow(WINDOWS | {"num_hidden_layers": 16}, {}, Settings(1, 8)),
    ],
)
def test_the_projection_is_the_whole_models_estimate(load, changes, options, settings):
    workload, cluster = load(changes, **options), Cluster(16, 8, 2**36, 0.1, "npu", 1e11, None)
    assert workload.depths
    projected, whole = (
        Search(each, cluster, print).least(settings) for each in (workload, replace(workload, depths=None))
    )
    for name in ("peak_bytes", *WORK):
        assert getattr(projected, name) == pytest.approx(getattr(whole, name), rel=0.005), name
    assert projected.host_bytes == pytest.approx(whole.host_bytes, rel=0.15)
