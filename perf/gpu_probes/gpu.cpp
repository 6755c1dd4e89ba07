#include "perf/gpu_probes/gpu.hpp"

#include "perf/gpu_probes/probes.hpp"

namespace agentgpu::probes {

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, 0), "cannot describe the GPU");
  return value;
}

Registration::Registration(void* host, size_t bytes) : host_(host) {
  check(cudaHostRegister(host, bytes, cudaHostRegisterMapped), "cannot register a sealed memfd");
}

void* Registration::device_address() const {
  void* device = nullptr;
  check(cudaHostGetDevicePointer(&device, host_, 0), "registered memory has no device address");
  return device;
}

Echo::Echo(const Stream& stream, const Shared<Mailbox>& mailbox, bool tells_time)
    : Resident(stream, mailbox->ping), mailbox_(*mailbox) {
  mailbox_ = {};
  stream.launch(launch_echo, mailbox.on_device(), tells_time);
}

void Echo::round_trip() {
  if (exchange(mailbox_, ++sent_)) return;
  stop();  // If the kernel faulted, this tells more.
  throw std::runtime_error("the kernel does not answer through host memory");
}

void probe_device(Findings& findings) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "cannot describe the GPU");
  findings.add_text("name", properties.name);
  findings.add_text("compute_capability", fmt::format("{}.{}", properties.major, properties.minor));
  findings.add("multiprocessors", properties.multiProcessorCount);
  findings.add("memory_bytes", properties.totalGlobalMem);
  findings.add_text("driver_cuda_version", cuda_version_text(driver_version()));
  findings.add_text("runtime_cuda_version", cuda_version_text(CUDART_VERSION));
  findings.add("kills_long_kernels", attribute(cudaDevAttrKernelExecTimeout) != 0);
  findings.add("takes_several_processes", attribute(cudaDevAttrComputeMode) == cudaComputeModeDefault);
  findings.add("host_native_atomics", attribute(cudaDevAttrHostNativeAtomicSupported) != 0);
  require(attribute(cudaDevAttrHostRegisterSupported) != 0, "this GPU cannot register host memory");
}

}  // namespace agentgpu::probes
