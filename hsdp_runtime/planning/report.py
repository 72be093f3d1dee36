"""What `estimate()` returns."""

from dataclasses import dataclass, field

from ..sizes import format_bytes
from ..statistics import format_table

LEFT_OUT = "the allocator's fragmentation, kernels' workspaces and the communicators' buffers"
#: The part that NCCL holds outside torch's allocator.
BACKEND = "NCCL's all-to-all"
#: The fields of `Estimate` that add up over a step.
WORK = (
    "shard_bytes",
    "replicate_bytes",
    "copied_bytes",
    "host_work_bytes",
    "recomputed_flops",
    "recomputed_bytes",
)
#: Bytes on the device, by what they are for.
Parts = dict[str, int]


def highest(peaks: dict[str, Parts]) -> str:
    """The first of the places where most memory is in use."""
    return max(peaks, key=lambda place: sum(peaks[place].values()))


@dataclass(frozen=True)
class Estimate:
    """One rank's needs in a steady step. It prints as a table.

    Attributes:
        parts: the bytes on the device at the peak, by what they are for.
        peak_at: where in the step the peak falls.
        host_bytes: the peak of what is offloaded or swapped to the host.
        checkpointed_bytes: what checkpointed layers hold on the device between forward and backward.
        assumptions: what was assumed where the program needed real values.
        shard_bytes, replicate_bytes: the whole size of a step's messages on each mesh dimension.
        copied_bytes: what a step copies between the host and the device.
        host_work_bytes: the operands of what a step computes on the host, such as an offloaded update.
        recomputed_flops: of the matrix products and attention that checkpoints run again.
        recomputed_bytes: the operands of the other operators that they run again.
        peaks: for each place in the step, the parts when most memory is in use there.
    """

    parts: Parts
    peak_at: str
    host_bytes: int
    checkpointed_bytes: int
    assumptions: tuple[str, ...]
    shard_bytes: int = 0
    replicate_bytes: int = 0
    copied_bytes: int = 0
    host_work_bytes: int = 0
    recomputed_flops: int = 0
    recomputed_bytes: int = 0
    peaks: dict[str, Parts] = field(default_factory=dict, repr=False)

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        rows = [
            ("device memory at the peak", self.peak_bytes),
            *((f"  {name}", size) for name, size in self.parts.items()),
            ("host memory", self.host_bytes),
            ("traffic on the shard dimension", self.shard_bytes),
            ("traffic on the replicate dimension", self.replicate_bytes),
            ("traffic to and from the host", self.copied_bytes),
        ]
        return "\n".join(
            [
                format_table([[name, format_bytes(size)] for name, size in rows]),
                f"The peak falls {self.peak_at}.",
                *(f"Assumed: {what}." for what in self.assumptions),
                f"Left out: {LEFT_OUT}.",
            ]
        )
