"""Agreement counts on labels packed 32 rows to a word."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import launch

BLOCK_C = 64
BLOCK_PAIRS = 32
WORDS_PER_PROGRAM = 512


@triton.jit(do_not_specialize=["N", "C"])
def pack_kernel(
    labels_ptr: tl.tensor,  # [N, C]
    packed_ptr: tl.tensor,  # int32 [words, 2 C]
    invalid_ptr: tl.tensor,  # int32 [1], zeroed
    N: tl.tensor,
    C: tl.tensor,
    BLOCK_C: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    word = program // tl.cdiv(C, BLOCK_C)
    columns = program % tl.cdiv(C, BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
    bits = tl.arange(0, 32)[:, None]
    rows = word * 32 + bits
    values = tl.load(labels_ptr + rows * C + columns[None, :], (rows < N) & (columns < C)[None, :], other=float("nan"))
    on, known = values == 1, values == values
    out = packed_ptr + word * 2 * C + columns
    tl.store(out, tl.sum(on.to(tl.int32) << bits, 0), columns < C)
    tl.store(out + C, tl.sum(known.to(tl.int32) << bits, 0), columns < C)
    if tl.max((known & (values != 1) & (values != 0)).to(tl.int32)) > 0:
        tl.store(invalid_ptr, 1)


@triton.jit
def _count_bits(v: tl.tensor) -> tl.tensor:
    # The compiler turns this into one instruction, and unlike libdevice's it can be interpreted.
    v -= (v >> 1) & 0x55555555
    v = (v & 0x33333333) + ((v >> 2) & 0x33333333)
    return (((v + (v >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit(do_not_specialize=["WORDS", "A", "B"])
def count_kernel(
    a_ptr: tl.tensor,  # int32 [WORDS, A]
    b_ptr: tl.tensor,  # int32 [WORDS, B]
    counts_ptr: tl.tensor,  # int64 [A, B], zeroed
    WORDS: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    across, down = tl.cdiv(B, BLOCK), tl.cdiv(A, BLOCK)
    j = program % across * BLOCK + tl.arange(0, BLOCK)
    i = program // across % down * BLOCK + tl.arange(0, BLOCK)
    first = program // across // down * SHARE
    counts = tl.zeros((BLOCK, BLOCK), tl.uint32)
    for word in range(first, tl.minimum(first + SHARE, WORDS)):
        a = tl.load(a_ptr + word * A + i, i < A, other=0).to(tl.uint32)
        b = tl.load(b_ptr + word * B + j, j < B, other=0).to(tl.uint32)
        counts += _count_bits(a[:, None] & b[None, :])
    wanted = (i < A)[:, None] & (j < B)[None, :]
    tl.atomic_add(counts_ptr + i[:, None] * B + j[None, :], counts.to(tl.int64), wanted, sem="relaxed")


def pack_labels(labels: Tensor) -> tuple[Tensor, bool]:
    N, C = labels.shape
    packed = labels.new_empty((triton.cdiv(N, 32), 2 * C), dtype=torch.int32)
    invalid = packed.new_zeros(1)
    launch(pack_kernel, len(packed) * triton.cdiv(C, BLOCK_C), labels, packed, invalid, N, C, BLOCK_C=BLOCK_C)
    return packed, bool(invalid)


def count_pairs(a: Tensor, b: Tensor) -> Tensor:
    (words, A), B = a.shape, b.shape[1]
    counts = a.new_zeros((A, B), dtype=torch.int64)
    programs = triton.cdiv(words, WORDS_PER_PROGRAM) * triton.cdiv(A, BLOCK_PAIRS) * triton.cdiv(B, BLOCK_PAIRS)
    launch(count_kernel, programs, a, b, counts, words, A, B, BLOCK=BLOCK_PAIRS, SHARE=WORDS_PER_PROGRAM)
    return counts
