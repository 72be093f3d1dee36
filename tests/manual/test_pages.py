"""What the manual says can be looked up: links, paths, YAML, commands, names and defaults."""

import argparse
import inspect
import re
import shlex
from importlib import import_module

import pytest
from launch import ROOT
from manual_pages import PAGES, anchors, blocks, prose, text_of
from torch.distributed.run import get_args_parser as torchrun_parser

import hsdp_runtime
from hsdp_runtime import Config, HSDPModule, OptimizerSwapConfig, hsdp
from hsdp_runtime.__main__ import _COMMANDS
from hsdp_runtime.integrations.fsdp2.settings import read_config

REFERENCE = "docs/reference.md"
#: `hsdp run` sets these for the processes under it.
INTERNAL_VARIABLES = {"HSDP_RUN_CONFIG", "HSDP_RUN_MARK"}


def sources(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return {
        path: path.read_text(encoding="utf-8") for path in paths if path.suffix in (".py", ".yaml", ".md")
    }


def test_every_block_is_of_a_kind_that_is_checked():
    assert [str(each) for each in blocks() if each.language not in ("python", "yaml", "sh", "text")] == []
    assert [page for page in PAGES if "```" in prose(page)] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_resolve(page):
    assert len(set(anchors(page))) == len(anchors(page)), "two headings have one anchor"
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, fragment = link.partition("#")
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        assert target.exists(), link
        assert not fragment or fragment in anchors(str(target.relative_to(ROOT.resolve()))), link
    for path in re.findall(r"(?<![\w/])(?:tests|examples|benchmarks|\.ci)/[\w./*-]*[\w*]", text_of(page)):
        assert any(ROOT.glob(path)), path


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []


def test_pages_that_the_source_names_exist():
    named = {
        (str(path), page)
        for path, text in sources("hsdp_runtime", "benchmarks", "examples", "tests").items()
        for page in re.findall(r"\bdocs/[\w/-]+\.md", text)
    }
    assert named and [each for each in named if each[1] not in PAGES] == []


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_yaml_loads(block, tmp_path):
    (path := tmp_path / "block.yaml").write_text(block.code)
    config = Config.from_yaml(path)
    if block.page == REFERENCE:  # it lists every key with its default
        assert config == Config()
        for section in Config().to_dict().values():
            assert [key for key in section if f"\n  {key}:" not in block.code] == []
    else:
        read_config(config)  # as `hsdp run --config` does


def parser_of(command):
    parser = argparse.ArgumentParser(prog=f"hsdp {command}", allow_abbrev=False)
    import_module(_COMMANDS[command][0], "hsdp_runtime").add_options(parser)
    return parser


def check_script(script, arguments):
    """One with no folder stands for the reader's own."""
    if "/" in script:
        source = (ROOT / script).read_text()
        assert [word for word in arguments if word.startswith("--") and f'"{word}"' not in source] == []


def check_command(words):
    match [word for word in words if not re.match(r"[A-Z_]+=", word)]:
        case ["hsdp", "run", *arguments]:
            check_command(parser_of("run").parse_args(arguments).command)
        case ["hsdp", command, *arguments]:
            parser_of(command).parse_args(arguments)
        case ["torchrun", *arguments]:
            options = torchrun_parser().parse_args(arguments)
            if options.module:
                assert options.training_script == "hsdp_runtime"
                check_command(["hsdp", *options.training_script_args])
            else:
                check_script(options.training_script, options.training_script_args)
        case ["python", script, *arguments]:
            check_script(script, arguments)
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case [program, *_]:
            assert program in (".", "accelerate", "llamafactory-cli"), "no check knows this program"


@pytest.mark.parametrize("block", blocks("sh"), ids=str)
def test_commands_parse(block):
    for line in re.split(r"\n|&&", block.code.replace("\\\n", " ").strip()):
        check_command(shlex.split(line, comments=True))


def test_the_reference_shows_every_public_name_option_and_variable():
    names = {*hsdp_runtime.__all__, *(name for name in vars(HSDPModule) if name[0] != "_")}
    names -= {"to_empty", "zero_grad"}  # these are torch's
    for command in _COMMANDS:
        names |= set(re.findall(r"--[\w-]+", parser_of(command).format_usage()))
    for text in sources("hsdp_runtime").values():
        names |= set(re.findall(r'"(HSDP_[A-Z_]+)"', text)) - INTERNAL_VARIABLES
    assert [name for name in names if not re.search(rf"{name}(?![\w-])", text_of(REFERENCE))] == []


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found if each.name != "self"]


def test_the_signatures_in_the_reference_are_the_codes():
    shown = dict(re.findall(r"`(\w+)\((.+?)\)`", prose(REFERENCE)))
    functions = {name for name in hsdp_runtime.__all__ if inspect.isfunction(getattr(hsdp_runtime, name))}
    functions -= {"hsdp", "has_native_copies"}  # a table has the first's arguments, and the second has none
    owners = dict.fromkeys([*functions, "ActivationCheckpointConfig"], hsdp_runtime) | {
        "unsharded": HSDPModule
    }
    for name, owner in owners.items():
        assert parameters(eval(f"lambda {shown[name]}: None")) == parameters(getattr(owner, name)), name


@pytest.mark.parametrize("function", [hsdp, OptimizerSwapConfig])
def test_the_defaults_in_the_reference_are_the_codes(function):
    shown = dict(re.findall(r"^\| `(\w+)` \| `?([^`| ]+)", text_of(REFERENCE), re.MULTILINE))
    for name, _, default in parameters(function):
        assert name == "module" or eval(shown[name]) == default, name
