// What Python calls. The headers are compiled as one unit, since each would have to parse ATen again.
#include "attention_choice.h"
#include "device.h"
#include "operators.h"

extern "C" {

void hostgpu_register_operators() {
  hostgpu::register_cpu_kernels_for_cuda();
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&hostgpu::choose_attention);
}

int hostgpu_host_waits() { return hostgpu::host_waits; }
int hostgpu_stream_waits() { return hostgpu::stream_waits; }
void hostgpu_observe(hostgpu::Observer observer) { hostgpu::observer = observer; }

}
