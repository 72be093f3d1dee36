"""The parts of torch that compat/dcp.py relies on."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Replicate, Shard

from hsdp_runtime.compat import dcp
from hsdp_runtime.compat.modules import transient_buffer_names
from hsdp_runtime.compat.tensors import pieces_cut_first, shard_within


def test_pieces_written_as_rows_are_read_as_columns(tmp_path):
    whole = torch.arange(12.0).view(4, 3)
    locations = [
        location
        for row in (0, 2)
        for location in dcp.write_pieces(
            tmp_path, f"__{row}_", {"x": dcp.Piece(whole[row : row + 2], [row, 0], [4, 3])}
        )
    ]
    dcp.write_metadata(tmp_path, {"x": (torch.float32, [4, 3])}, locations)
    assert {file.name for file in tmp_path.iterdir()} == {dcp.METADATA_FILE, "__0_0.distcp", "__2_0.distcp"}

    read = set()
    storage, columns = dcp.Storage(tmp_path, lambda file, *_: read.add(file)), torch.empty(4, 2)
    storage.read("x", dcp.Piece(columns, [0, 1], [4, 3]))
    assert torch.equal(columns, whole[:, 1:])
    assert storage.tensors == {"x": (torch.float32, (4, 3))}
    assert read == {"__0_0.distcp", "__2_0.distcp"}


def test_a_strided_shard_tells_its_pieces():
    assert [pieces_cut_first(each) for each in (shard_within(3), Shard(0), Replicate())] == [3, 1, 1]


def test_names_that_torch_gives():
    class Stateful(nn.Module):
        def get_extra_state(self):
            return 1

    wrapped = torch.compile(checkpoint_wrapper(nn.Linear(1, 1)), backend="eager")
    name, _ = next(wrapped.named_parameters())
    assert set(name.split(".")) == dcp.WRAPPER_NAMES | {"weight"}

    module = Stateful()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("computed", torch.ones(1), persistent=False)
    assert list(module.state_dict()) == ["kept", dcp.EXTRA_STATE]
    assert transient_buffer_names(module) == {"computed"}
