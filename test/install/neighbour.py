"""Uses each library named on the command line in turn, in one process, with its symbols global if it can be."""

import ctypes
import importlib
import os
import sys

import attnc


def use_attnc(step):
    context = attnc.Context("sim:gfx942")
    attnc.Plan(context, attnc.Problem(head_dim=64, seq_q=40, score=f"score + {step}"))


def use_triton(step):
    triton_amd = importlib.import_module("triton_amd")
    kernel, _ = triton_amd.compile_kernel("gfx942", False, triton_amd.Config(bm=32, bn=32, warps=1))
    print(kernel.asm["amdgcn"])


def use_llvm(step):
    """The system's shared LLVM, with an option of attnc's set the other way."""
    llvm = ctypes.CDLL("libLLVM-22.so", os.RTLD_GLOBAL)
    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter"):
        getattr(llvm, f"LLVMInitializeAMDGPU{part}")()
    llvm.LLVMParseCommandLineOptions(2, (ctypes.c_char_p * 2)(b"host", b"-disable-machine-sink=false"), None)


def use_torch(step):
    torch = importlib.import_module("torch")
    assert torch.ones(3).sum() == 3


if __name__ == "__main__":
    sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
    for step, name in enumerate(sys.argv[1:]):
        globals()[f"use_{name}"](sys.argv[1 : step + 1].count(name))
