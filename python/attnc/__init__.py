"""attnc compiles attention kernels at run time. `attnc.torch` takes PyTorch tensors."""

from ._core import Arguments, Context, Error, Option, Plan, Problem, Status, Tensor, TensorInfo, version

__all__ = ["Arguments", "Context", "Error", "Option", "Plan", "Problem", "Status", "Tensor", "TensorInfo", "version"]
