"""A Hopper GEMM's sizes and schedule, and all that follows from them at compile time."""

from dataclasses import dataclass

from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.errors import InputError
from kernelkit.core.integers import round_up
from kernelkit.kernels.common.pipeline import TMA_ALIGNMENT, WARPGROUP, WGMMA_M
from kernelkit.kernels.common.sizes import Size, is_static
from kernelkit.kernels.common.tiles import swap_if


def aligned(extent: Size, dtype: str) -> Size:
    """The length of a row once it is padded for TMA. One that arrives at run time must need no padding."""
    return round_up(extent, TMA_ALIGNMENT // ITEMSIZE[dtype]) if is_static(extent) else extent


@dataclass(frozen=True)
class Problem:
    """C[M, N] = A[M, K] @ B[K, N] for each matrix of the batch. A transposed operand is stored the other way round."""

    batch: tuple[Size, ...]
    M: Size
    N: int
    K: Size
    in_dtype: str
    out_dtype: str
    transpose_a: bool = False
    transpose_b: bool = False
    max_m: int | None = None
    """Where M arrives at run time, an upper bound of it."""
    b_packing: int = 1
    """If above 1, B is made of int32 words that each hold so many of its elements."""
    tf32: bool = True
    """Whether float32 operands may be rounded."""

    @property
    def operand_dtype(self) -> str:
        """wgmma takes a float32 as TF32, to which TMA rounds it."""
        return "custom[tfloat32]" if self.in_dtype == "float32" and self.tf32 else self.in_dtype

    @property
    def b_dtype(self) -> str:
        return "int32" if self.b_packing > 1 else self.operand_dtype

    @property
    def a_shape(self) -> tuple[int, ...]:
        return self._padded(*swap_if(self.transpose_a, self.M, self.K))

    @property
    def b_shape(self) -> tuple[int, ...]:
        return self._padded(*swap_if(self.transpose_b, self.K, self.N))

    @property
    def c_shape(self) -> tuple[int, ...]:
        return (*self.batch, self.M, self.N)

    @property
    def needs_padding(self) -> bool:
        rows = (self.M if self.transpose_a else self.K, self.K if self.transpose_b else self.N)
        return any(aligned(row, self.in_dtype) != row for row in rows)

    def _padded(self, rows: int, columns: int) -> tuple[int, ...]:
        return (*self.batch, rows, aligned(columns, self.in_dtype))


@dataclass(frozen=True)
class Config:
    block_m: int
    block_n: int
    block_k: int
    stages: int
    cluster_m: int
    cluster_n: int
    splits: int
    """The most blocks among which the K of a tile in the last wave is split."""
    blocks: int
    """The most that are launched; one for each SM."""
    group_m: int
    """The rows of tiles that are walked together, so that blocks share operands in L2."""
    stagger: int
    """The K steps by which the second consumer warpgroup falls behind the first at a tile's end."""
    head_start: int = 0
    """The K steps that a block is spared if it must send its sums, so that they arrive in time."""
    always_swap: bool = False
    """Also where the tile's height would not need it."""

    def __post_init__(self) -> None:
        if min(self.cluster_m, self.cluster_n) > 1 or self.stages < 2:
            raise InputError("a cluster is one row or one column of blocks, and the pipeline has at least two stages")
        if min(self.splits, self.group_m) < 1 or self.blocks < self.cluster_size:
            raise InputError("splits and group_m must be at least 1, and blocks at least one cluster")
        if self.head_start < 0:
            raise InputError("head_start must not be negative")
        if self.block_m % 16 or (self.swap_ab and self.block_n not in (64, 128, 256)):
            raise InputError("block_m must be a multiple of 64, or one of 16 with a block_n of 64, 128 or 256")

    @property
    def may_split(self) -> bool:
        return self.splits > 1

    @property
    def swap_ab(self) -> bool:
        """wgmma's M is fixed at 64, and its N is any multiple of 8. For other heights, compute C.T = B.T @ A.T."""
        return self.always_swap or self.block_m % WGMMA_M != 0

    @property
    def acc_shape(self) -> tuple[int, int]:
        return swap_if(self.swap_ab, self.block_m, self.block_n)

    @property
    def consumer_groups(self) -> int:
        return min(2, self.acc_shape[0] // WGMMA_M)

    @property
    def consumer_threads(self) -> int:
        return WARPGROUP * self.consumer_groups

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n
