"""Compiles every launch that the Triton back end can make, for real GPUs, and prints what each uses.

Run in a process of its own, since interpreted kernels cannot be compiled.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from excavate_kernels.backends.triton import agreement, assign, distances, silhouette
from excavate_kernels.backends.triton.tiles import OPTIONS
from excavate_kernels.points import PointSets

POINTERS = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32", torch.int64: "*i64"}
launches = {}


def record(kernel, programs, *arguments, **constants):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants}
    types, aligned = {}, {}
    for i, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if value is None:
            constants[name] = None
        elif isinstance(value, int):
            assert kernel.params[i].do_not_specialize, f"{name} would be compiled anew for some values"
            types[name] = "i32"
        else:
            types[name], aligned[i,] = POINTERS[value.dtype], [["tt.divisibility", 16]]
    types = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    launches[f"{kernel.__name__} {constants}"] = ASTSource(kernel, types, constants, aligned), options


def record_all_launches():
    for module in (agreement, assign, distances, silhouette):
        module.launch = record
    # Both sides of every choice of tile, with widths that do and do not fill one.
    for D, K in [(6, 2), (16, 256), (32, 8), (2047, 33)]:
        points = PointSets.of([torch.zeros(4, D)])
        centres, k = torch.zeros(1, 1, K, D), torch.ones(1, 1, dtype=torch.int32)
        labels, closest = assign.nearest(points, centres, k)
        assign.reassign(points, centres, k, labels, centres.double())
        distances.squared_distances(points, centres[0])
        distances.seed_potentials(points, torch.zeros(1, 1, 2, dtype=torch.int64), closest)
        silhouette.distance_sums(points, labels, K)
    packed, _ = agreement.pack_labels(torch.zeros(4, 4))
    agreement.count_pairs(packed, packed)


def usage(source, options, capability):
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=OPTIONS | options)
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(kernel.asm["cubin"])
        dump = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name])
    (stack,) = re.findall(rb"STACK:(\d+)", dump)
    return {"spilled": int(stack), "shared": kernel.metadata.shared}


if __name__ == "__main__":
    record_all_launches()
    print(json.dumps({name: usage(*launch, int(sys.argv[1])) for name, launch in launches.items()}))
