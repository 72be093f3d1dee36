"""Configuration files: what they mean, how people type them, and what is refused."""

import json
import sys

import pytest
import torch
import yaml
from launch import ROOT
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hsdp_runtime import Config, HSDPError, build_optimizer, hsdp, stats
from hsdp_runtime.selection import choose_meshes

EXAMPLE = ROOT / "examples" / "config.yaml"


class Custom(torch.optim.Optimizer):
    def __init__(self, params, lr: float, mode="plain", **more):
        super().__init__(params, {"lr": lr, "mode": mode, **more})


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Config.from_yaml(tmp_path / "job.yaml")

    return read


def test_the_example_survives_json_and_yaml(read):
    config = Config.from_yaml(EXAMPLE)
    data = config.to_dict()
    assert data["optimizer"]["lr"] == 3e-4 and data["mixed_precision"]["param_dtype"] == "bfloat16"
    assert Config.from_dict(json.loads(json.dumps(data))) == read(yaml.safe_dump(data)) == config
    assert Config.from_dict(yaml.safe_load(EXAMPLE.read_text())) == config


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"---\n{text}...\n",
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
        str.upper,
    ],
)
def test_files_as_editors_save_them(read, encode):
    assert read(encode(EXAMPLE.read_text())) == Config.from_yaml(EXAMPLE)


@pytest.mark.parametrize(
    "text", ["", "# nothing", "hsdp:\noptimizer: {}\nmixed_precision: ~\n", "optimizer:\n  swap:"]
)
def test_empty_files_and_sections_give_the_defaults(read, text):
    assert read(text) == Config()


@pytest.mark.parametrize(
    ("text", "path", "expected"),
    [
        ("activation_checkpoint: {mode: off}", "activation_checkpoint.mode", "off"),
        ("activation_checkpoint: Full", "activation_checkpoint.mode", "full"),
        (
            "activation_checkpoint: {mode: full, layers: [0, '*.mlp']}",
            "activation_checkpoint.layers",
            [0, "*.mlp"],
        ),
        ("activation_checkpoint: {op_policy: aten.mm}", "activation_checkpoint.op_policy", ["aten.mm"]),
        ("hsdp: {Shard-Level: Level2}", "hsdp.shard_level", 2),
        ("hsdp: {cpu_offload: Yes}", "hsdp.cpu_offload", True),
        ("hsdp: {prefetch: 010}", "hsdp.prefetch", 10),
        ("mixed_precision: {param_dtype: torch.half}", "mixed_precision.param_dtype", "float16"),
        ("mixed_precision: {param_dtype: bf16}", "mixed_precision.enabled", True),
        ("mixed_precision: {reduce_dtype: bf16}", "mixed_precision.param_dtype", None),
        ("mixed_precision: on", "mixed_precision.param_dtype", "bfloat16"),
        ("optimizer: {lr: 1e-4}", "optimizer.lr", 1e-4),
        ("optimizer: {lr: '1E-4'}", "optimizer.lr", 1e-4),
        ("optimizer: {amsgrad: no, fused: off}", "optimizer.fused", False),
        ("optimizer:\n  betas: (0.8, 0.9)", "optimizer.betas", [0.8, 0.9]),
        ("optimizer: {target: adafactor, eps: [null, 1e-3]}", "optimizer.eps", [None, 1e-3]),
        ("optimizer: torch.optim.sgd.SGD", "optimizer.target", "torch.optim.SGD"),
        ("optimizer: {swap: true}", "optimizer.swap.enabled", True),
        ("optimizer: {swap: {min_numel: 1_000}}", "optimizer.swap.enabled", True),
        ("optimizer: {<<: {lr: &x 0.5, eps: 1}, eps: *x}", "optimizer.eps", 0.5),
        (f"optimizer: {{target: {__name__}.Custom, lr: '1e-3', extra: 2e-3}}", "optimizer.extra", 2e-3),
        (f"optimizer: {{target: {__name__}.Custom, day: 2024-01-01}}", "optimizer.day", "2024-01-01"),
        ("%YAML 1.1\n---\nhsdp: {prefetch: !!int 010}", "hsdp.prefetch", 10),
        ("optimizer: {betas:[0.8,0.9], swap:}", "optimizer.betas", [0.8, 0.9]),
        ("optimizer: {<<: [{lr: 1}, {lr: 2}]}", "optimizer.lr", 1),
        ("mixed_precision: &a {enabled: on}\noptimizer: {swap: {<<: *a}}", "optimizer.swap.enabled", True),
        ("hsdp: {keep_gathered: 12GiB}", "hsdp.keep_gathered", "12GiB"),
        ("hsdp: {ignored_params: head.bias}", "hsdp.ignored_params", ["head.bias"]),
        ("hsdp: {units: [Block, [norm, head]]}", "hsdp.units", ["Block", ["norm", "head"]]),
    ],
)
def test_values_as_people_type_them(read, text, path, expected):
    value = read(text).to_dict()
    for key in path.split("."):
        value = value[key]
    assert value == expected and type(value) is type(expected)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("optimiser: {}", "optimiser: unknown key. Did you mean 'optimizer'"),
        ("hsdp: {shard_levl: 1}", "hsdp.shard_levl: .*mean 'shard_level'"),
        ("optimizer: {weight_decy: 1}", "optimizer.weight_decy: .*mean 'weight_decay'"),
        ("optimizer: {swap: {times: 1}}", "optimizer.swap.times: .*mean 'swap_times'"),
        ("hsdp:\n  prefetch: 1\n  prefetch: 2", "line 3: hsdp.prefetch: .*twice"),
        ("optimizer: {lr: 1, LR: 2}", "optimizer.LR: .*twice"),
        ("hsdp: {shard_level: 4}", "hsdp.shard_level: 4 is not allowed"),
        ("hsdp: {prefetch: true}", "hsdp.prefetch: expected a number"),
        ("hsdp: {prefetch: -1}", "hsdp.prefetch: .*0"),
        ("hsdp: {comm_async: maybe}", "hsdp.comm_async: expected true or false"),
        ("hsdp: {keep_gathered: -1}", "hsdp.keep_gathered: .*12GiB"),
        ("hsdp: {keep_gathered: no}", "hsdp.keep_gathered: .*12GiB"),
        ("hsdp: {ignored_params: 3}", "hsdp.ignored_params: expected a list"),
        ("hsdp: {units: [a, []]}", "hsdp.units: expected auto"),
        ("hsdp: {units: [[a, [b]]]}", "hsdp.units: expected auto"),
        ("optimizer: {<<: {eps: 1}, lr: 1, lr: 2}", "optimizer.lr: .*twice"),
        ("optimizer: {swap: {state_keys: []}}", "optimizer.swap.state_keys: "),
        ("hsdp: [1]", "hsdp: expected keys and values"),
        ("- hsdp", "top level: expected keys and values"),
        ("mixed_precision: {param_dtype: bf61}", "mixed_precision.param_dtype: .*mean 'bf16'"),
        ("activation_checkpoint: {mode: selectiv}", "activation_checkpoint.mode: .*mean 'selective'"),
        ("hsdp: {memory_limit: 80}", "hsdp.memory_limit: .*60GiB"),
        ("activation_checkpoint: {memory_budget: lots}", "activation_checkpoint.memory_budget: "),
        ("activation_checkpoint: {op_policy: [aten.nope]}", "activation_checkpoint.op_policy: .*aten.nope"),
        ("optimizer: {eps: 1e-8, lr: -1}", "optimizer.lr: AdamW refuses"),
        ("optimizer:\n  lr: 0,001", "optimizer.lr: expected a number"),
        ("optimizer: {lr: }", "optimizer.lr: expected a number"),
        ("optimizer: {betas: 0.9}", "optimizer.betas: expected a list"),
        ("optimizer: {amsgrad: nope}", "optimizer.amsgrad: expected true or false"),
        ("optimizer: {target: AdamWW}", "optimizer.target: .*mean 'AdamW'"),
        ("optimizer: {target: builtins.dict}", "optimizer.target: .*not a subclass"),
        ("optimizer: {target: torch.ones}", "optimizer.target: .*not a subclass"),
        ("optimizer: {swap: {state_keys: [exp_avgsq]}}", "optimizer.swap.state_keys.0: .*mean 'exp_avg_sq'"),
        ("optimizer: {swap: {state_keys: momentum_buffer}}", "optimizer.swap.state_keys: .*lacks"),
        ("hsdp: !!python/object/apply:builtins.dict []", "hsdp: the tag .* is not allowed"),
        ("hsdp:\n\tprefetch: 1", "line 2: .*not tabs"),
        ("hsdp: {}\n---\nhsdp: {}", "line 2: not valid YAML"),
        (b"# caf\xe9\n", "UTF-8"),
        pytest.param("#" * (2**20 + 1), "larger than 1 MiB", id="large"),
        pytest.param("a: " + "{a: " * 100, "nested more than 16", id="deep"),
        ("a: &a [*a]", "contains itself"),
        pytest.param(BOMB, "more than 10000", id="expanding"),
    ],
)
def test_mistakes_name_the_file_the_key_and_the_nearest_name(read, text, complaint):
    with pytest.raises(HSDPError, match=f"job.yaml: .*{complaint}"):
        read(text)


def aliases(length, count=9000):
    return f"[&a {'x' * length}{', *a' * count}]"


HOSTILE = {
    "escape": ('a: "\\U00110000"', "line 1: .*out of range"),
    "larger escape": ('a: "\\UFFFFFFFF"', "line 1: .*out of range"),
    "half a character": ('hsdp: {"\\ud800": 1}', "hsdp"),
    "version": (f"%YAML 1.{'9' * 5000}\n---\n", "line 1: .*out of range"),
    "budget": (f"activation_checkpoint: {{memory_budget: {'9' * 400}GiB}}", "memory_budget: .*out of range"),
    "digits": (f"hsdp: {{keep_gathered: {'9' * 100_000}!}}", "hsdp.keep_gathered: "),
    "exponent": ("optimizer: {lr: 1e999}", "optimizer.lr: .*finite"),
    "tag": (f"%TAG !a! {'x' * 100_000}\n---\nhsdp: [{'!a!b 1, ' * 9000}]", "hsdp: the tag x+ is not allowed"),
    "anchor": (f"hsdp: *{'x' * 100_000}", "undefined alias"),
    "key": (f"hsdp:\n  ? {'x' * 100_000}\n  : 1", "hsdp.x+: unknown key"),
    "long aliases": (f"hsdp: {{shard_level: {aliases(100_000)}}}", "hsdp.shard_level: .*16 MiB"),
    "short aliases": (f"hsdp: {{shard_level: {aliases(1000)}}}", "hsdp.shard_level: .*not allowed"),
    "layers": (f"activation_checkpoint: {{layers: [{aliases(1000, 100)}]}}", "activation_checkpoint.layers"),
    "merging itself": ("optimizer: &a {<<: *a}", "contains itself"),
}


@pytest.mark.parametrize(("text", "complaint"), HOSTILE.values(), ids=HOSTILE)
def test_absurd_files_get_a_short_error(read, text, complaint):
    with pytest.raises(HSDPError, match=complaint) as caught:
        read(text)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("key", ["shard_level", "prefetch", "keep_gathered", "grad_scale", "comm_async"])
def test_a_huge_integer_in_a_dict_is_refused(key):
    with pytest.raises(HSDPError, match=f"hsdp.{key}: "):
        Config.from_dict({"hsdp": {key: 10**5000}})


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(HSDPError, match=r"absent\.yaml: cannot be read"):
        Config.from_yaml(tmp_path / "absent.yaml")


def test_a_target_imports_nothing(read, tmp_path, monkeypatch):
    (tmp_path / "not_imported.py").write_text("from torch.optim import SGD")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(HSDPError, match="import its module first"):
        read("optimizer: not_imported.SGD")
    assert "not_imported" not in sys.modules


def test_a_dict_may_hold_classes_and_dtypes():
    config = Config.from_dict(
        {"optimizer": {"target": Custom, "lr": 1}, "mixed_precision": {"param_dtype": torch.half}}
    )
    assert config.mixed_precision.param_dtype == "float16"
    assert config.build_optimizer(nn.Linear(2, 2)).defaults["mode"] == "plain"


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(5, 9), nn.GELU(), nn.Linear(9, 5)) for _ in range(3))
    ).bfloat16()


@pytest.fixture
def options_for(mocker):
    """The options that `Config.shard` gives to `hsdp()` for an `hsdp` section."""
    called = mocker.patch("hsdp_runtime.config.config.hsdp")

    def options_for(model, **section):
        config = Config.from_dict({"hsdp": section})
        assert Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config
        config.shard(model)
        return called.call_args.kwargs

    return options_for


def test_keep_gathered_and_ignored_params_reach_hsdp(options_for):
    options = options_for(network(), keep_gathered=0, ignored_params=[])
    assert options["keep_gathered"] == 0 and "ignored_params" not in options
    assert options_for(network(), keep_gathered="12GiB")["keep_gathered"] == "12GiB"


def test_ignored_params_by_name(options_for):
    model = network()
    model[2][0].weight = model[1][0].weight
    found = options_for(model, ignored_params=["0.*.bias", "0.0.bias", "2.0.weight"])["ignored_params"]
    assert list(map(id, found)) == list(map(id, [model[0][0].bias, model[0][2].bias, model[1][0].weight]))
    for pattern in ("*.gain", "Parameter", "[" * 100_000):
        with pytest.raises(HSDPError, match=r"hsdp\.ignored_params: .* matches nothing"):
            options_for(model, ignored_params=["0.0.bias", pattern])


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("*.mlp", ["mlp", "layers.0.mlp"]), ("lay*.mlp", ["layers.0.mlp"]), ("layers.*.mlp", ["layers.0.mlp"])],
)
def test_a_pattern_means_the_same_in_a_file_and_in_python(options_for, pattern, names):
    model = nn.ModuleDict({"mlp": nn.Linear(2, 2), "layers": nn.ModuleList([nn.Sequential()])})
    model.layers[0].mlp = nn.Linear(2, 2)
    modules = list(map(model.get_submodule, names))
    weights = [id(module.weight) for module in modules]
    options = options_for(model, units=[pattern], ignored_params=[f"{pattern}.weight"])
    assert options["units"] == modules and list(map(id, options["ignored_params"])) == weights
    candidates = {id(model.mlp.weight), id(model.layers[0].mlp.weight)}
    assert set(choose_meshes(model, {pattern: DeviceMesh.__new__(DeviceMesh)}, candidates)) == set(weights)


def test_a_pattern_for_units_takes_the_outermost_matches(options_for):
    model = network()
    assert options_for(model, units=["*"])["units"] == list(model)
    assert options_for(model, units=["1.*"])["units"] == list(model[1])


def test_control_characters_in_a_path_or_a_key_are_spelt_out(tmp_path):
    (path := tmp_path / "job\x1b[2J.yaml").write_text('"\\e]0;title\\a": 1')
    with pytest.raises(HSDPError, match=r"job\\x1b\[2J\.yaml: \\x1b\]0;title\\x07: unknown key"):
        Config.from_yaml(path)


def test_an_inner_list_of_units_is_one_tuple_of_modules(options_for):
    model = network()
    units = options_for(model, units=["0", ["2.0", "1.[02]", "2.0"]])["units"]
    assert units == [model[0], (model[2][0], model[1][0], model[1][2])]
    with pytest.raises(HSDPError, match=r"hsdp\.units: 'head' matches nothing"):
        options_for(model, units=[["0", "head"]])


@on_ranks(2)
def test_a_config_does_what_the_same_arguments_do():
    config = Config.from_dict(
        {
            "hsdp": {"shard_level": 2, "grad_scale": 0.5, "units": ["*"]},
            "mixed_precision": {"param_dtype": "fp32"},
            "activation_checkpoint": "full",
            "optimizer": {
                "target": "SGD",
                "lr": 0.1,
                "momentum": 0.9,
                "fp32_main_params": True,
                "swap": True,
            },
        }
    )
    configured = config.shard(network())
    by_hand = hsdp(network(), shard_level=2, grad_scale=0.5, param_dtype=torch.float32)
    optimizers = [
        config.build_optimizer(configured),
        build_optimizer(by_hand, torch.optim.SGD, lr=0.1, momentum=0.9, fp32_main_params=True),
    ]
    calls = []
    configured[0][0].register_forward_hook(lambda *_: calls.append(None))
    for model, optimizer in zip((configured, by_hand), optimizers, strict=True):
        for _ in range(2):
            model(torch.ones(2, 5)).square().sum().backward()
            optimizer.step()
    assert len(calls) == 4  # each forward is replayed
    for ours, theirs in zip(configured.parameters(), by_hand.parameters(), strict=True):
        assert torch.equal(ours.main_param.to_local(), theirs.main_param.to_local())


@on_ranks(2)
def test_units_by_class_or_name():
    def units(entries):
        return stats(Config.from_dict({"hsdp": {"units": entries}}).shard(network()))

    assert units(["Linear"]) == units(["?.0", "?.2"]) == stats(hsdp(network(), units=nn.Linear)) != units([])
    with pytest.raises(HSDPError, match=r"hsdp\.units: 'Liner' .*mean 'Linear'"):
        units(["Liner"])
