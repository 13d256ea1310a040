"""Compiles the head's kernels for GPUs that need not be present, and prints each one's shared memory as JSON."""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from trl_fused.kernels.head import kernels
from trl_fused.kernels.head.tiles import choose_tiles


def build(kernel, architecture, types, constants, **options):
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or name.endswith("_stride") and kind != "constexpr"
    }
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


def build_projection(architecture, dtype, size, tiles, parts, repair):
    """With a bias, a cap and a store, which need the most memory."""

    def tiled(*block):
        return f"tensordesc<{dtype}[{block[0]}, {block[1]}]>" if tiles.tma else f"*{dtype}"

    types = dict(hidden=tiled(tiles.rows, tiles.depth), weight=tiled(tiles.columns, tiles.depth), bias=f"*{dtype}")
    types |= dict(exps=tiled(tiles.rows, tiles.columns), targets="*i64", shift="*fp32", parts="*fp32", raised="*i32")
    types |= dict(n="i32", width="i32", start="i32", exps_stride="i32", scale="fp32", cap="fp32")
    constants = dict(H=size, BM=tiles.rows, BN=tiles.columns, BK=tiles.depth, TMA=tiles.tma)
    constants |= dict(DOT="ieee", BIASED=True, CAPPED=True, PARTS=parts, STORE=True, REPAIR=repair)
    return build(kernels.project, architecture, types, constants, num_warps=tiles.warps, num_stages=tiles.stages)


def shared_memory(architecture):
    used, capability = {}, divmod(architecture, 10)
    for dtype, size in [("bf16", 896), ("fp32", 896)] + [("bf16", 36)] * (architecture == 90):
        tiles = choose_tiles(capability, int(dtype[2:]) // 8, size % 8 == 0)
        for job, parts in [("totals", 5), ("exponentials", 0), ("repair", 0)]:
            used[f"{dtype} {size} {job}"] = build_projection(architecture, dtype, size, tiles, parts, job == "repair")
    types = dict(parts="*fp32", totals="*fp64", shift="*fp32", raised="*i32", product="*fp32", n="i32", tiles="i32")
    used["fold"] = build(kernels.fold, architecture, types, dict(H=896, PARTS=5, RESCALE=True, ROWS=16, TILES=64))
    types = dict(hidden="*bf16", weight="*fp32", bias="*fp32", targets="*i64", out="*fp32", scale="fp32", cap="fp32")
    types |= dict(row_stride="i32", product="*fp32", own="*fp32", factor="*fp32")
    constants = dict(depth_stride=1, H=896, BLOCK=1024)
    used["target"] = build(kernels.target_logit, architecture, types, constants | dict(BIASED=True, CAPPED=True))
    constants |= dict(PRECISION=triton.language.bfloat16)
    used["hidden_grad"] = build(kernels.hidden_grad, architecture, types, constants)
    return {name: kernel.metadata.shared for name, kernel in used.items()}


if __name__ == "__main__":
    print(json.dumps(shared_memory(int(sys.argv[1]))))
