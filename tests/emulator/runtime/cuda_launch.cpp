// The runtime's functions for streams and launches, and those that nvcc's generated code calls.
#include <fatbinary_section.h>

#include "tests/emulator/runtime/calls.hpp"

using namespace agentgpu::emulator;

namespace {

// What stands between `<<<` and `>>>`.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};
thread_local Configuration pushed;

void enqueue(Context& context, cudaStream_t stream, Launch launch) {
  if (context.device.is_busy() && !context.options.may_wait)
    throw Fault("a launch would wait for the running kernel");
  ++context.launches;
  stream_of(stream).queue.push_back({std::move(launch)});
}

// The card is one for which the PTX was made: 90 for sm_90.
int architecture_of(const Program& program) {
  return std::stoi(std::string(program.module.target.substr(3)));
}

size_t shared_bytes_max(int architecture) {
  static const std::map<int, size_t> kib{{75, 64},  {80, 163},  {86, 99}, {89, 99},
                                         {90, 227}, {100, 227}, {120, 99}};
  if (!kib.contains(architecture)) throw Fault("the shared memory of sm_{} is not emulated", architecture);
  return kib.at(architecture) << 10;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier)

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return call(
      [&](Context& context) { *stream = reinterpret_cast<cudaStream_t>(&context.device.add_stream()); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  cudaStreamSynchronize(stream);
  return call([&](Context& context) { context.device.remove_stream(stream_of(stream)); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call([&](Context& context) {
    if (!stream_of(stream).is_busy()) return cudaSuccess;
    if (context.defect == Defect::kKernelFaults) return cudaErrorIllegalAddress;
    try {
      if (!context.is_stuck()) context.device.run(context.options.slice);
    } catch (const Fault& fault) {
      abort_with(fault);  // It is the kernel's, and not this call's.
    }
    return stream_of(stream).is_busy() ? cudaErrorNotReady : cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  call([&](const Context& context) {
    if (stream_of(stream).is_busy() && !context.options.may_wait)
      throw Fault("cudaStreamSynchronize would wait for the running kernel");
  });
  cudaError_t error = cudaErrorNotReady;
  while (error == cudaErrorNotReady) error = cudaStreamQuery(stream);
  return error;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  return call([&](Context& context) {
    *attributes = {};
    attributes->ptxVersion = architecture_of(context.kernels.program_of(stub));
  });
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return call([&](Context& context) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
      throw Fault("function attribute {} is not emulated", static_cast<int>(attribute));
    const Program& program = context.kernels.program_of(stub);
    size_t bytes = value;
    for (const Variable& variable : program.entry.shared) bytes += variable.bytes;
    if (bytes > shared_bytes_max(architecture_of(program))) return cudaErrorInvalidValue;
    context.reserved_shared_bytes[stub] = value;
    return cudaSuccess;
  });
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return call([&](Context& context) {
    enqueue(context, stream, make_launch(context, stub, grid, block, arguments, shared_bytes));
  });
}

cudaError_t cudaLaunchCooperativeKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes, cudaStream_t stream) {
  return call([&](Context& context) {
    Launch launch = make_launch(context, stub, grid, block, arguments, shared_bytes);
    launch.workspace = context.device.add_workspace();
    enqueue(context, stream, std::move(launch));
  });
}

// These are declared in the toolkit's crt/host_runtime.h and crt/device_functions.h.
extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) { return static_cast<void**>(wrapper); }
void __cudaRegisterFatBinaryEnd(void** /*wrapper*/) {}
void __cudaUnregisterFatBinary(void** /*wrapper*/) {}
char __cudaInitModule(void** /*wrapper*/) { return 1; }
void __cudaRegisterVar(void** /*wrapper*/, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void** wrapper, const char* stub, char*, const char* name, int, uint3*, uint3*,
                            dim3*, dim3*, int*) {
  call([&](Context& context) {
    context.kernels.add(stub, reinterpret_cast<const __fatBinC_Wrapper_t*>(wrapper)->data, name);
  });
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *static_cast<cudaStream_t*>(stream) = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(stub));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
}

// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
