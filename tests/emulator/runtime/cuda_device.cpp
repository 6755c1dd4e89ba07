// The runtime's functions for the device as a whole, and for errors.
#include <cstring>

#include "tests/emulator/runtime/calls.hpp"

using namespace agentgpu::emulator;

// NOLINTBEGIN(readability-identifier-naming)

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

// The name is how `status`, the log and the GPU check tell that no GPU is at work.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  std::strcpy(properties->name, "an emulated GPU");
  properties->multiProcessorCount = Device::kMultiprocessors;
  properties->totalGlobalMem = Device::kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = Device::kMultiprocessors; return cudaSuccess;
    case cudaDevAttrComputeMode: *value = cudaComputeModeDefault; return cudaSuccess;
    case cudaDevAttrHostRegisterSupported: *value = 1; return cudaSuccess;
    case cudaDevAttrKernelExecTimeout:
    case cudaDevAttrMpsEnabled:
    case cudaDevAttrHostNativeAtomicSupported: *value = 0; return cudaSuccess;
    default: abort_in_call(Fault("device attribute {} is not emulated", static_cast<int>(attribute)));
  }
}

// One that no real GPU has.
cudaError_t cudaDeviceGetPCIBusId(char* text, int bytes, int /*device*/) {
  std::strncpy(text, "ffff:ff:1f.7", bytes);
  return cudaSuccess;
}

cudaError_t cudaDeviceReset() {
  return call([](Context& context) {
    if (context.device.is_busy() && context.defect != Defect::kKernelFaults)
      throw Fault("cudaDeviceReset would wait for the running kernel");
    context.device.reset();
  });
}

// A bad launch has ended the process.
cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaSuccess ? "cudaSuccess" : "an error of the emulated GPU";
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorIllegalAddress: return "an illegal memory access";
    default: return "an unknown error";
  }
}

// NOLINTEND(readability-identifier-naming)
