"""torch's 1F1B pipelines, plain and interleaved, with its own `PipelineStage`."""

import torch
from environments import NEWEST
from jobs import RUNTIMES, SCRIPTS, run, torchrun


def test_the_losses_and_weights_are_those_of_fsdp2(tmp_path):
    command = torchrun(SCRIPTS / "pipeline.py", ranks=4)
    folders = (run(NEWEST, runtime, tmp_path / runtime, command, ranks=4) for runtime in RUNTIMES)
    theirs, ours = ([torch.load(folder / f"{rank}.pt") for rank in range(4)] for folder in folders)
    assert [len(result["losses"]) for result in ours[3]] == [12, 12]
    torch.testing.assert_close(ours, theirs)
