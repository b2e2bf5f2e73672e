// Which attention kernel torch picks on an H100, after `sdp_utils.cpp` in its `native/transformers/cuda`.
#pragma once
#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>

#include <cmath>
#include <mutex>

namespace hostgpu {

struct AttentionCall {
  const at::Tensor &query, &key, &value;
  const std::optional<at::Tensor>& mask;
  double dropout;
  bool is_causal, may_group;

  bool is_half() const { return query.scalar_type() == at::kHalf || query.scalar_type() == at::kBFloat16; }
  bool is_grouped() const { return query.sym_size(1) != key.sym_size(1); }

  bool heads_fit(int64_t multiple, int64_t most) const {
    for (auto size : {query.sym_size(3), value.sym_size(3)})
      if (size % multiple != 0 || size > most) return false;
    return true;
  }

  bool suits_a_fused_kernel() const {
    for (auto* x : {&query, &key, &value})
      if (x->dim() != 4 || x->sym_stride(3) != 1 || x->sym_size(2) == 0 || x->sym_size(0) != query.sym_size(0))
        return false;
    return (!mask || mask->sym_stride(-1) == 1) && (may_group || !is_grouped());
  }

  bool suits(at::SDPBackend backend) const {
    auto& settings = at::globalContext();
    bool is_deterministic = settings.deterministicAlgorithms() && !settings.deterministicAlgorithmsWarnOnly();
    switch (backend) {
      case at::SDPBackend::math:
        return settings.userEnabledMathSDP();
      case at::SDPBackend::cudnn_attention:
        return settings.userEnabledCuDNNSDP() && suits_a_fused_kernel() && is_half() && heads_fit(8, 128) &&
               !is_deterministic && !(mask && mask->requires_grad()) && key.sym_size(2) != 1 &&
               std::floor(dropout * 16) == dropout * 16;
      case at::SDPBackend::flash_attention:
        return settings.userEnabledFlashSDP() && suits_a_fused_kernel() && is_half() && heads_fit(1, 256) && !mask &&
               query.sym_size(3) == value.sym_size(3) && (!is_causal || query.sym_size(2) == key.sym_size(2));
      case at::SDPBackend::efficient_attention:
        return settings.userEnabledMemEfficientSDP() && suits_a_fused_kernel() && !is_grouped() &&
               (is_half() || query.scalar_type() == at::kFloat) && heads_fit(is_half() ? 8 : 4, 65536);
      default:
        return false;
    }
  }
};

inline int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                                std::optional<double> /*scale*/, bool may_group) {
  // Torch's first choice in a process moves cuDNN to the front: cuDNN, flash, efficient, math, overrideable.
  static std::once_flag first;
  std::call_once(first, [] { at::globalContext().setSDPPriorityOrder({3, 1, 2, 0, 4}); });
  AttentionCall call{query, key, value, mask, dropout, is_causal, may_group};
  for (auto backend : at::globalContext().sDPPriorityOrder())
    if (call.suits(backend)) return static_cast<int64_t>(backend);
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

}  // namespace hostgpu
