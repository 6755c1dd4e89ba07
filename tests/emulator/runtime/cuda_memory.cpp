// The runtime's functions for memory. Any of them may wait for running kernels on a GPU.
#include <bit>
#include <cstdlib>

#include "tests/emulator/runtime/calls.hpp"

using namespace agentgpu::emulator;

// NOLINTBEGIN(readability-identifier-naming)

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return call_when_idle(__func__, [&](Context& context) {
    const auto address =
        context.defect != Defect::kOutOfMemory ? context.device.allocate(bytes) : std::nullopt;
    *pointer = std::bit_cast<void*>(address.value_or(0));
    return address ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

cudaError_t cudaFree(void* pointer) {
  return call_when_idle(__func__, [&](Context& context) {
    if (pointer != nullptr) context.device.free(std::bit_cast<uint64_t>(pointer));
    return cudaSuccess;
  });
}

// Of this process alone.
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = Device::kMemoryBytes;
  return call([&](const Context& context) { *free = context.device.free_bytes(); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t /*stream*/) {
  return call_when_idle(__func__, [&](Context& context) {
    context.device.fill(std::bit_cast<uint64_t>(to), static_cast<std::byte>(value), bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t /*stream*/) {
  return call_when_idle(__func__, [&](Context& context) {
    if (kind == cudaMemcpyHostToDevice) {
      context.device.upload(std::bit_cast<uint64_t>(to), {static_cast<const std::byte*>(from), bytes});
    } else if (kind == cudaMemcpyDeviceToHost) {
      context.device.download({static_cast<std::byte*>(to), bytes}, std::bit_cast<uint64_t>(from));
    } else {
      throw Fault("only copies between the host and the device are emulated");
    }
    return cudaSuccess;
  });
}

cudaError_t cudaHostRegister(void* host, size_t bytes, unsigned /*flags*/) {
  return call_when_idle(__func__, [&](Context& context) {
    if (context.defect == Defect::kCannotPin) return cudaErrorMemoryAllocation;
    context.device.register_host({static_cast<std::byte*>(host), bytes});
    return cudaSuccess;
  });
}

cudaError_t cudaHostUnregister(void* host) {
  return call_when_idle(__func__, [&](Context& context) {
    context.device.unregister_host(static_cast<std::byte*>(host));
    return cudaSuccess;
  });
}

cudaError_t cudaHostGetDevicePointer(void** pointer, void* host, unsigned /*flags*/) {
  return call([&](const Context& context) {
    *pointer = std::bit_cast<void*>(context.device.address_of_host(static_cast<std::byte*>(host)));
  });
}

cudaError_t cudaHostAlloc(void** host, size_t bytes, unsigned flags) {
  constexpr size_t kPageBytes = 4096;
  *host = std::aligned_alloc(kPageBytes, (bytes / kPageBytes + 1) * kPageBytes);
  return *host != nullptr ? cudaHostRegister(*host, bytes, flags) : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void* host) {
  const cudaError_t error = cudaHostUnregister(host);
  std::free(host);
  return error;
}

// NOLINTEND(readability-identifier-naming)
