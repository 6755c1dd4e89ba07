// `Gpu` on the CUDA runtime.
#include <dlfcn.h>

#include <array>
#include <cstdlib>

#include "device/cuda/gpu.hpp"
#include "device/cuda/kernel.cuh"

namespace agentgpu::device {
namespace {

void check(cudaError_t error, const std::string& what) {
  if (error != cudaSuccess) throw GpuError(what + ": " + cudaGetErrorString(error));
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, 0), "cannot query the GPU");
  return value;
}

// Asks NVML, which comes with the driver. Call it before this process has a context of its own.
bool has_other_processes() {
  constexpr int kInsufficientSize = 7;  // NVML's answer when a list doesn't fit; here, in no room.
  std::array<char, 32> bus_id{};
  check(cudaDeviceGetPCIBusId(bus_id.data(), static_cast<int>(bus_id.size()), 0), "cannot query the GPU");
  void* const nvml = ::dlopen("libnvidia-ml.so.1", RTLD_NOW);
  if (nvml == nullptr) return false;
  const auto call = [nvml](const char* name, auto... arguments) {
    const auto function = reinterpret_cast<int (*)(decltype(arguments)...)>(::dlsym(nvml, name));
    return function != nullptr ? function(arguments...) : -1;
  };
  if (call("nvmlInit_v2") != 0) return false;
  void* device = nullptr;
  unsigned count = 0;
  const bool found =
      call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.data(), &device) == 0 &&
      call("nvmlDeviceGetComputeRunningProcesses_v3", device, &count, nullptr) == kInsufficientSize;
  call("nvmlShutdown");
  return found;
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu() {
    // A kernel that is loaded lazily may wait for ours to end.
    ::setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    int count = 0;
    check(cudaGetDeviceCount(&count), "no usable GPU");
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0), "no usable GPU");
    facts_.name = properties.name;
    facts_.multiprocessors = static_cast<uint32_t>(properties.multiProcessorCount);
    facts_.has_display_watchdog = attribute(cudaDevAttrKernelExecTimeout) != 0;
    facts_.is_time_sliced = attribute(cudaDevAttrMpsEnabled) == 0 && has_other_processes();
    check(prepare_scheduler(shared_bytes_), "the kernel was not built for " + facts_.name);
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cannot use " + facts_.name);
  }

  CudaGpu(const CudaGpu&) = delete;
  CudaGpu& operator=(const CudaGpu&) = delete;
  // Destroys this process's context, so that a daemon which took the CPU holds no GPU memory.
  ~CudaGpu() override {
    if (cudaStreamQuery(stream_) != cudaErrorNotReady) cudaDeviceReset();
  }

  [[nodiscard]] Facts facts() const override { return facts_; }

  void* allocate(size_t bytes) override {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), "cannot allocate " + std::to_string(bytes) + " bytes on the GPU");
    return memory;
  }
  void free(void* memory) noexcept override { cudaFree(memory); }

  // These two use the kernel's stream, which does not wait for the default one.
  void clear(void* memory, size_t bytes) override {
    check(cudaMemsetAsync(memory, 0, bytes, stream_), "cannot clear GPU memory");
    check(cudaStreamSynchronize(stream_), "cannot clear GPU memory");
  }
  void upload(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_), "cannot copy to the GPU");
    check(cudaStreamSynchronize(stream_), "cannot copy to the GPU");
  }

  void* register_host(void* host, size_t bytes) override {
    check(cudaHostRegister(host, bytes, cudaHostRegisterMapped), "cannot pin shared memory");
    void* address = nullptr;
    const cudaError_t error = cudaHostGetDevicePointer(&address, host, 0);
    if (error != cudaSuccess) cudaHostUnregister(host);
    check(error, "cannot map shared memory on the GPU");
    return address;
  }
  void unregister_host(void* host) noexcept override { cudaHostUnregister(host); }

  void launch(std::span<const Shard> shards, bool sets_clock) override {
    check(launch_scheduler(shards, sets_clock, shared_bytes_, stream_), "cannot launch the kernel");
  }

  bool is_running() override {
    const cudaError_t error = cudaStreamQuery(stream_);
    if (error != cudaErrorNotReady) check(error, "the kernel failed");
    return error == cudaErrorNotReady;
  }

 private:
  Facts facts_;
  uint32_t shared_bytes_ = 0;
  cudaStream_t stream_ = nullptr;
};

}  // namespace

std::shared_ptr<Gpu> open_gpu() { return std::make_shared<CudaGpu>(); }

}  // namespace agentgpu::device
