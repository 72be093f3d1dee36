"""What a job has logged and exported, and how closely two jobs must agree."""

import json
from dataclasses import dataclass, field

import torch
from jobs import OURS, RUNTIMES, THEIRS
from safetensors.torch import load_file

#: Relative tolerances. Most programs log four decimal places, so a figure may also differ by one in the last.
FP32, BF16, LAST_PLACE = 1e-4, 1e-2, 1.01e-4


@dataclass
class Outcome:
    #: The values under each name in the log, such as one loss for each step.
    figures: dict[str, list[float]]
    weights: dict[str, torch.Tensor] = field(default_factory=dict)


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def columns(rows, *names):
    found = {name: [float(row[name]) for row in rows if name in row] for name in names}
    assert all(found.values()), found
    return found


def read_trainer_log(folder):
    log = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return columns(log, "loss", "grad_norm", "eval_loss")


def read_weights(folder):
    weights = {
        name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()
    }
    assert weights, f"nothing was exported to {folder}"
    return weights


def assert_alike(actual, expected, tolerance):
    """Weights count as one vector, since Adam turns the rounding of a tiny gradient into a whole step."""
    torch.testing.assert_close(actual.figures, expected.figures, rtol=tolerance, atol=LAST_PLACE)
    kinds = [
        {name: (each.shape, each.dtype) for name, each in it.weights.items()} for it in (actual, expected)
    ]
    assert kinds[0] == kinds[1]
    if expected.weights:
        names = list(expected.weights)
        found, wanted = (
            torch.cat([it.weights[n].double().flatten() for n in names]) for it in (actual, expected)
        )
        assert (found - wanted).norm() / wanted.norm() <= tolerance


def compare(train, folder, tolerance):
    """Call `train(runtime, folder)` for each runtime, and return the outcomes, which must be alike."""
    outcomes = {runtime: train(runtime, folder / runtime) for runtime in RUNTIMES}
    assert_alike(outcomes[OURS], outcomes[THEIRS], tolerance)
    return outcomes
