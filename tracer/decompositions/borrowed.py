"""The operators that are taken apart by torch's own decompositions, and differentiated by its formulas."""

from ..torch_calls import aten

_NAMES = """
    celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward mish mish_backward
    softplus softplus_backward softshrink threshold threshold_backward sigmoid_backward tanh_backward
    gelu_backward silu_backward _softmax_backward_data _log_softmax_backward_data
    mse_loss mse_loss_backward huber_loss huber_loss_backward smooth_l1_loss smooth_l1_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    select_backward slice_backward lerp nan_to_num logaddexp xlogy roll
"""
BORROWED = frozenset(getattr(aten, name) for name in _NAMES.split())
