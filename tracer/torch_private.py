"""Every private name of torch that tracefuse uses, so that a new torch release is checked in one place.

The names are torch's own. Those that only some builds have are looked up when they are needed.
"""

# ruff: noqa: F401, I001
# mypy: disable-error-code="attr-defined"
import importlib
import inspect
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

# fmt: off
import torch
from torch import _dynamo as dynamo, _foreach_copy_
from torch._C import (
    DisableTorchFunction, ScriptFunction, ScriptMethod,
    _are_functorch_transforms_active, _current_graph_task_id, _DisableAutocast,
    _dispatch_has_kernel_for_dispatch_key, _FunctionBase, _get_cudnn_sdp_enabled, _get_flash_sdp_enabled,
    _get_deterministic_algorithms, _get_function_stack_at, _get_math_sdp_enabled, _has_storage, _is_tracing,
    _get_mem_efficient_sdp_enabled, _is_any_autocast_enabled, _is_fwd_grad_enabled, _len_torch_dispatch_stack,
    _len_torch_function_stack, _pop_torch_function_stack, _push_on_torch_function_stack, _set_grad_enabled,
    _set_sdp_use_cudnn, _set_sdp_use_flash, _set_sdp_use_math,
    _set_sdp_use_mem_efficient, _storage_Use_Count, _swap_tensor_impl, _will_engine_execute_node,
    _set_throw_on_mutable_data_ptr, _disabled_torch_dispatch_impl, _disabled_torch_function_impl,
    _is_torch_function_enabled, DisableTorchFunctionSubclass,
    _set_conj, _set_neg,
)
from torch._C._autograd import (
    CreationMeta, _get_creation_meta, _set_creation_meta, _get_sequence_nr,
    _get_current_graph_task_keep_graph, _pop_saved_tensors_default_hooks, _push_saved_tensors_default_hooks,
    _top_saved_tensors_default_hooks as saved_tensor_hooks, _unsafe_set_version_counter,
)
from torch._C._dynamo.guards import GlobalStateGuard, TensorGuards, _empty_strided_cpu, dict_version
from torch._C._functorch import (
    _add_batch_dim, _is_vmap_fallback_enabled, _remove_batch_dim, _set_vmap_fallback_enabled,
    is_functorch_wrapped_tensor, is_legacy_batchedtensor,
)
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo import config as dynamo_config, eval_frame
from torch._dynamo.eval_frame import set_code_exec_strategy, skip_code
from torch._dynamo.source import ConstantSource
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import get_compilation_metrics
from torch._functorch import eager_transforms, vmap as functorch_vmap
from torch._higher_order_ops import utils as higher_order_utils
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException, DynamicOutputShapeException, FakeTensor, FakeTensorMode,
    UnsupportedOperatorException, in_kernel_invocation_manager,
)
from torch.nested._internal import nested_tensor, ops as jagged_ops
from torch.nested._internal.nested_tensor import (
    NestedTensor, get_tensor_symint, nested_view_from_values_offsets_lengths,
)
from torch.utils._sympy.singleton_int import SingletonInt
from torch.autograd import _is_checkpoint_valid, _profiler_enabled, forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.checkpoint import _StopRecomputationError
# fmt: on

EXTENSION_FILE = torch._C.__file__  # the shared library that loads all of torch's others
associative_scans = importlib.import_module("torch._higher_order_ops.associative_scan")  # not the function
DelayedError = torch._C._functions.DelayedError
is_python_dispatch_off = partial(torch._C._dispatch_tls_is_dispatch_key_excluded, torch._C.DispatchKey.Python)
forward_ad_level = partial(getattr, forward_ad, "_current_level")
# Of the wrappers that `torch.compiler.disable` makes. Each has the function in its variable `fn`.
DISABLING_CODE = dynamo.disable(lambda: None).__code__
SHALLOW_DISABLING_CODE = dynamo.disable(lambda: None, recursive=False).__code__


def native_function(name: str) -> Callable[..., Any] | None:
    """The function of this name in torch's C++ core, if this build has one."""
    return getattr(torch._C, name, None)


def python_dispatch_enabled() -> Any:
    """A context in which tensor subclasses and dispatch modes are heard, even inside `no_dispatch()`."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False)


def finished_work() -> Any:
    """What a collective operator returns for work that needs no waiting."""
    return torch._C._distributed_c10d.FakeWork().boxed()


def native_apply(function: type) -> Callable[..., Any]:
    """`apply` of an `autograd.Function`, without support for torch.func and without any patch."""
    return vars(_FunctionBase)["apply"].__get__(None, function)


def dtensor_settings(cls: Any) -> tuple[Any, ...]:
    """What `implicit_replication()` and `loss_parallel()` change."""
    return cls._op_dispatcher._allow_implicit_replication, len(cls._op_dispatcher._custom_op_handlers)


def dtensor_draws(cls: Any) -> Any:
    return cls._op_dispatcher._random_ops


def dtensor_internals() -> tuple[type, type]:
    """The classes that choose placements, and that hold the mask of a row-wise embedding."""
    from torch.distributed.tensor._ops._mask_buffer import MaskBuffer
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    return ShardingPropagator, MaskBuffer


def hide_from_dynamo(code: CodeType) -> None:
    """Dynamo is to compile neither this nor what it calls. Unlike `disable`, this costs a call nothing."""
    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def marked_dims(x: torch.Tensor) -> tuple[set[int], set[int]]:
    """The dims that `mark_dynamic` or `maybe_mark_dynamic` was given, and those that `mark_static` was."""

    def dims(*names: str) -> set[int]:
        return {dim % x.ndim for name in names for dim in vars(x).get(name, ()) if -x.ndim <= dim < x.ndim}

    return dims("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices"), dims("_dynamo_static_indices")


def is_one_of_several_views(x: torch.Tensor) -> bool:
    return x._is_view() and _get_creation_meta(x) == CreationMeta.MULTI_OUTPUT_NODE


def mark_one_of_several_views(view: torch.Tensor) -> None:
    _set_creation_meta(view, CreationMeta.MULTI_OUTPUT_NODE)


def checkpoint_run(pack_hook: Callable[..., Any]) -> tuple[Any, Any] | None:
    """For a hook of a non-reentrant checkpoint: an object for that call, and a key for its recomputation.

    The key is None in the first run.
    """
    if getattr(pack_hook, "__module__", None) != _StopRecomputationError.__module__:
        return None
    hook = inspect.unwrap(pack_hook)
    cells = {name: cell.cell_contents for name, cell in zip(hook.__code__.co_freevars, hook.__closure__)}
    return (cells["frame"], None) if "frame" in cells else (cells["target_frame_ref"](), cells["gid"])
