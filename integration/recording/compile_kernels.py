"""Compiles the Triton kernels for an H100, which takes no device. Prints each build's size."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from parity_cli.capture.recorder.device import fused, kernels


def build(kernel, pointers, **constants):
    signature = {
        parameter.name: "constexpr"
        if parameter.name in constants
        else pointers.get(parameter.name, parameter.annotation)
        for parameter in kernel.params
    }
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": fused.WARPS})
    print(kernel.__name__, len(compiled.asm["cubin"]))
    return compiled


def build_scan(dtype, strided=False, **others):
    pointers = {"values": dtype, "starts": "*i64", "signs": "*i8", "out": "*fp64"} | others
    absent = {name: None for name in ("minus", "scale") if name not in others}
    return build(kernels.scan, pointers, **absent, STRIDED=strided, CHECKSUM=True, ROWS=fused.ROWS)


if __name__ == "__main__":
    build_scan("*fp32", minus="*fp32")
    build_scan("*bf16", strided=True, scale="*fp32")
    build_scan("*fp16", scale="*fp32")
    build(kernels.fold, {"scans": "*fp64", "out": "*fp64"}, MOST=fused.PROGRAMS, ROWS=16)
    build(kernels.squares, {"example": "*bf16", "stretches": "*i64", "out": "*fp64"}, WIDTH=2048)
