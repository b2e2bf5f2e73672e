// Every CPU kernel serves for CUDA too: its tensors are labelled "cpu" while it runs.
#pragma once
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <set>
#include <span>

#include "device.h"

namespace hostgpu {

using Names = std::set<std::string>;
using Arguments = std::span<c10::IValue>;
using Observer = void (*)(const char* name, const char* strides);

inline std::atomic<Observer> observer;

template <class Visit>
void each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
}

inline void label(const c10::Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

inline void label(const at::Tensor& tensor, Device device) {
  struct Fields : c10::TensorImpl {
    static auto device() { return &Fields::device_opt_; }
  };
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  impl->*Fields::device() = device;
  if (impl->has_storage()) label(impl->unsafe_storage(), device);
}

// Labels a call's arguments "cpu" for as long as it lives.
class OnTheHost {
 public:
  OnTheHost(const std::string& name, Arguments arguments) {
    static const Names mixing = {
        "aten::copy_", "aten::index", "aten::_index_put_impl_", "aten::_ctc_loss", "aten::_ctc_loss_backward"};
    bool is_mixed = false;
    for (auto& argument : arguments) {
      each_tensor(argument, [&](const at::Tensor& tensor) {
        tensors_.emplace_back(tensor, tensor.device());
        if (tensor.is_cuda() && !home_) home_ = tensor.device();
        is_mixed |= tensor.is_cuda() ? tensor.device() != home_ : tensor.dim() > 0;
      });
      if (argument.isStorage()) storages_.emplace_back(argument.toStorage(), argument.toStorage().device());
      if (argument.isDevice() && argument.toDevice().is_cuda()) {
        home_ = cuda_device(argument.toDevice().index());
        argument = Device(c10::kCPU);
      }
    }
    TORCH_CHECK(!is_mixed || mixing.count(name), "Expected all tensors to be on the same device, in ", name);
    for (auto& [tensor, device] : tensors_)
      if (device.is_cuda()) label(tensor, c10::kCPU);
    for (auto& [storage, device] : storages_) label(storage, c10::kCPU);
  }

  ~OnTheHost() {
    for (auto& [storage, device] : storages_) label(storage, device);
    for (auto& [tensor, device] : tensors_)
      if (device.is_cuda()) label(tensor, device);
  }

  // A new tensor belongs on the device of the call.
  void adopt(const at::Tensor& result) const {
    for (auto& [tensor, device] : tensors_)
      if (tensor.is_same(result)) return;
    label(result, home_.value_or(cuda_device(-1)));
  }

 private:
  std::vector<std::pair<at::Tensor, Device>> tensors_;
  std::vector<std::pair<c10::Storage, Device>> storages_;
  std::optional<Device> home_;
};

// As JSON: for each tensor that is read, the strides of the dims that are longer than 1.
inline std::string strides_of(const c10::FunctionSchema& schema, Arguments arguments) {
  std::vector<std::string> lists;
  for (size_t at = 0; at < arguments.size() && !schema.arguments()[at].is_out(); at++)
    each_tensor(arguments[at], [&](const at::Tensor& tensor) {
      std::vector<int64_t> used;
      for (int64_t dim = 0; dim < tensor.dim(); dim++)
        if (tensor.size(dim) > 1) used.push_back(tensor.stride(dim));
      lists.push_back("[" + c10::Join(",", used) + "]");
    });
  return "[" + c10::Join(",", lists) + "]";
}

// With TF32 allowed, the factors of a float32 product keep ten bits of mantissa.
inline void truncate_to_tf32(const std::string& name, Arguments arguments) {
  static const std::map<std::string, size_t> first_factor = {
      {"aten::mm", 0}, {"aten::bmm", 0}, {"aten::addmm", 1}, {"aten::baddbmm", 1}};
  if (!first_factor.count(name)) return;
  auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  for (auto& factor : arguments.subspan(first_factor.at(name), 2))
    if (precision == at::Float32Precision::TF32 && factor.toTensor().scalar_type() == at::kFloat)
      factor = factor.toTensor().view(at::kInt).bitwise_and(-(1 << 13)).view(at::kFloat);
}

inline void run_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  auto arguments = Arguments(*stack).last(schema.arguments().size());
  if (Observer observe = observer) observe(schema.name().c_str(), strides_of(schema, arguments).c_str());
  if (schema.name() == "aten::_local_scalar_dense") host_waits++;

  static std::recursive_mutex labels;
  std::lock_guard held(labels);
  OnTheHost call(schema.name(), arguments);
  c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  truncate_to_tf32(schema.name(), arguments);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (const auto& result : Arguments(*stack).last(schema.returns().size()))
    each_tensor(result, [&](const at::Tensor& tensor) { call.adopt(tensor); });
}

inline void register_cpu_kernels_for_cuda() {
  static torch::Library aten(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  // These composites would go on to call cuDNN or the driver.
  const Names composites = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    auto overload = c10::toString(name);
    if (!overload.starts_with("aten::") || !op || !op->hasSchema() || overload == "aten::_fused_sdp_choice") continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || composites.count(overload))
      aten.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_the_cpu>());
  }
}

}  // namespace hostgpu
