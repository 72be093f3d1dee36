import re
import runpy

import pytest
from launch import ROOT, device_count, run_python

from hsdp_runtime import has_native_copies

SCRIPT = ROOT / "examples" / "train.py"


@pytest.mark.slow
def test_it_learns_a_users_text_with_the_example_config(tmp_path):
    text = tmp_path / "my book.txt"
    text.write_text("It was the best of times, it was the worst of times. " * 4)

    status, output = run_python(SCRIPT, "--text", text, "--config", "examples/config.yaml", "--steps", 3)

    assert status == 0, output
    assert "212 bytes of text" in output
    assert ("C++ copies" in output) == (has_native_copies() and "2 x cpu" in output)
    first, last = map(float, re.findall(r"loss (\S+) +[\d,]+ tokens/s +peak memory [\d,]+ MiB", output))
    assert last < first - 0.1


@pytest.mark.slow
def test_it_reaches_the_same_loss_on_the_virtual_npu():
    if device_count():
        pytest.skip("the example would take the real device")
    losses = []
    for device in ("cpu", "npu"):
        status, output = run_python(SCRIPT, "--steps", 4, virtual_npu=device == "npu")
        assert status == 0 and f"2 x {device}" in output, output
        losses.append([float(loss) for loss in re.findall(r"loss (\S+)", output)])
    first, last = losses[0]
    assert last < first - 0.1
    assert losses[1] == pytest.approx(losses[0], abs=0.002)  # they are printed to three places


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--text", "missing.txt"], "cannot read 'missing.txt': No such file"),
        (["--text", "."], "cannot read '.': Is a directory"),
        (["--text", "short.txt"], "'short.txt' is too short: it has 5 bytes"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--steps", "0"], "--steps must be at least 1"),
    ],
)
def test_bad_input_is_explained_before_ranks_start(
    arguments, complaint, tmp_path, monkeypatch, mocker, capsys
):
    (tmp_path / "short.txt").write_text("hello")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(SCRIPT), *arguments])
    torchrun = mocker.patch("torch.distributed.run.main")

    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(SCRIPT), run_name="__main__")

    assert complaint in capsys.readouterr().err
    torchrun.assert_not_called()


@pytest.mark.parametrize(("kind", "devices", "ranks"), [("cuda", 1, 1), ("cuda", 8, 2), ("mps", 1, 2)])
def test_ranks_never_share_a_gpu(kind, devices, ranks, monkeypatch, mocker):
    monkeypatch.setattr("sys.argv", [str(SCRIPT)])
    mocker.patch("torch.accelerator.current_accelerator").return_value.type = kind
    mocker.patch("torch.accelerator.device_count", return_value=devices)
    torchrun = mocker.patch("torch.distributed.run.main")

    runpy.run_path(str(SCRIPT), run_name="__main__")

    assert f"--nproc-per-node={ranks}" in torchrun.call_args.args[0]
