// Two devices with streams and events. All work is done when it is queued, so waits are only counted.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <utility>

namespace hostgpu {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr DeviceIndex device_count = 2;
inline thread_local DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[device_count] = {};
inline std::atomic<int> streams_made, host_waits, stream_waits;

// A negative index means the current device.
inline Device cuda_device(int index) {
  TORCH_CHECK(index < device_count, "CUDA error: invalid device ordinal");
  return Device(c10::kCUDA, index < 0 ? current_device : index);
}

inline DeviceIndex exchange_device(int index) { return std::exchange(current_device, cuda_device(index).index()); }

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return cuda_device(current_device); }
  Device exchangeDevice(Device d) const override { return cuda_device(exchange_device(d.index())); }
  void setDevice(Device d) const override { exchange_device(d.index()); }
  void uncheckedSetDevice(Device d) const noexcept override { exchange_device(d.index()); }

  static Stream stream(Device d, c10::StreamId id) { return Stream(Stream::UNSAFE, cuda_device(d.index()), id); }
  static c10::StreamId& current_stream(Device d) { return current_streams[cuda_device(d.index()).index()]; }
  Stream getStream(Device d) const noexcept override { return stream(d, current_stream(d)); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int) const override { return stream(d, ++streams_made); }
  Stream exchangeStream(Stream s) const noexcept override {
    return stream(s.device(), std::exchange(current_stream(s.device()), s.id()));
  }

  void record(void** event, const Stream&, const DeviceIndex, const c10::EventFlag) const override {
    *event = &streams_made;  // anything but null
  }
  bool queryEvent(void*) const override { return true; }
  void block(void*, const Stream&) const override { stream_waits++; }
  void synchronizeEvent(void*) const override { host_waits++; }
  void synchronizeStream(const Stream&) const override { host_waits++; }
  void synchronizeDevice(const DeviceIndex) const override { host_waits++; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

}  // namespace hostgpu

namespace at {

// The registry looks for a class of this name.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  long versionCUDART() const override { return 13000; }

  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 91900; }
  long versionRuntimeCuDNN() const override { return 91900; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return true; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }

  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex current_device() const override { return hostgpu::current_device; }
  DeviceIndex getCurrentDevice() const override { return hostgpu::current_device; }
  DeviceIndex deviceCount() const override { return hostgpu::device_count; }
  int getNumGPUs() const override { return hostgpu::device_count; }

  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
