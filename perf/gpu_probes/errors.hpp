// CUDA's errors as exceptions, and whether there is a GPU at all.
#pragma once

#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace agentgpu::probes {

struct NoGpu : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check(cudaError_t result, std::string_view what) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(
      fmt::format("{}: {} ({})", what, cudaGetErrorString(result), cudaGetErrorName(result)));
}

inline void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

// 0 if there is no driver.
inline int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

inline std::string cuda_version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

// Throws NoGpu if there is no driver or no device, and another error if there is one that doesn't work.
inline void require_gpu() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  // A missing driver and an old one give the same error.
  if (result == cudaErrorStubLibrary || (result == cudaErrorInsufficientDriver && driver_version() == 0)) {
    throw NoGpu("no NVIDIA driver is installed");
  }
  if (result == cudaErrorNoDevice) throw NoGpu("the NVIDIA driver shows no GPU");
  check(result, fmt::format("cannot start CUDA {} on a driver for CUDA {}", cuda_version_text(CUDART_VERSION),
                            cuda_version_text(driver_version())));
  // This makes the context, so that no probe times that.
  check(cudaSetDevice(0), "cannot use the GPU");
}

}  // namespace agentgpu::probes
