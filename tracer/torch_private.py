"""Every private torch module that tracefuse imports, so that a new torch release is checked in one place."""

from types import CodeType

import torch
from torch._C._autograd import (  # type: ignore[attr-defined]
    _top_saved_tensors_default_hooks as saved_tensor_hooks,
)
from torch._C._dynamo.guards import GlobalStateGuard, TensorGuards, dict_version
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.eval_frame import set_code_exec_strategy, skip_code
from torch._dynamo.source import ConstantSource
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch import eager_transforms
from torch._functorch import vmap as functorch_vmap
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    in_kernel_invocation_manager,
)
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.checkpoint import _StopRecomputationError

__all__ = [
    "EXTENSION_FILE",
    "ConstantSource",
    "DataDependentOutputException",
    "DimDynamic",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GlobalStateGuard",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "PythonPrinter",
    "ShapeEnv",
    "TensorGuards",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
    "_SingleLevelFunction",
    "_StopRecomputationError",
    "_disable_current_modes",
    "decomposition_table",
    "dict_version",
    "eager_transforms",
    "enable_python_dispatcher",
    "functorch_vmap",
    "hide_from_dynamo",
    "in_kernel_invocation_manager",
    "pytree",
    "saved_tensor_hooks",
    "skip_code",
    "suggest_memory_format",
]

EXTENSION_FILE = torch._C.__file__  # the shared library that loads all of torch's others


def hide_from_dynamo(code: CodeType) -> None:
    """Dynamo is to compile neither this nor what it calls. Unlike `disable`, this costs a call nothing."""
    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
