#include "tests/emulator/runtime/calls.hpp"

#include <boost/stacktrace.hpp>

namespace agentgpu::emulator {

void abort_in_call(const std::exception& fault) {
  abort_with(
      Fault("{}\nin this call of the host:\n{}", fault.what(), to_string(boost::stacktrace::stacktrace())));
}

Stream& stream_of(cudaStream_t stream) {
  if (stream == nullptr) throw Fault("the default stream would wait for other kernels, and is not emulated");
  return *reinterpret_cast<Stream*>(stream);
}

Launch make_launch(Context& context, const void* stub, dim3 grid, dim3 block, void** arguments,
                   size_t shared_bytes) {
  if (grid.y * grid.z * block.y * block.z != 1) throw Fault("only launches of one dimension are emulated");
  if (shared_bytes > context.reserved_shared_bytes[stub])
    throw Fault("a launch with {} bytes of dynamic shared memory, which were not reserved", shared_bytes);
  Launch launch{&context.kernels.program_of(stub), grid.x, block.x};
  launch.shared_bytes = static_cast<uint32_t>(shared_bytes);
  for (const Variable& parameter : launch.program->entry.parameters) {
    const auto* const bytes = static_cast<const std::byte*>(*arguments++);
    launch.arguments.emplace_back(bytes, bytes + parameter.bytes);
  }
  return launch;
}

}  // namespace agentgpu::emulator
