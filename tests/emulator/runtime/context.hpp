// The one emulated GPU of this process, behind the stand-in for the CUDA runtime. Tests reach it here.
//
// AGENTGPU_EMULATOR_SEED       seeds the order of blocks, warps, lanes and stores; 1 if it is not set
// AGENTGPU_EMULATOR_PTX        a file to run in place of the PTX that is linked in
// AGENTGPU_EMULATOR_COVERAGE   a folder, to which each process adds what it ran as it exits
#pragma once

#include <map>
#include <mutex>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/runtime/device.hpp"
#include "tests/emulator/runtime/kernels.hpp"

namespace agentgpu::emulator {

enum class Defect : uint8_t { kNone, kKernelFaults, kKernelHangs, kOutOfMemory, kCannotPin };

struct Options {
  // Kernels run for so many instructions whenever the host asks after them.
  uint64_t slice = 20'000;
  // If it doesn't ask for a while, a thread runs them. Without that, a seed gives the same run each time.
  bool runs_unasked = true;
  // Whether a call may wait for a kernel, as it does on a GPU. Beside a persistent one that is a fault.
  bool may_wait = false;
};

struct Context {
  [[nodiscard]] bool is_stuck() const {
    return defect == Defect::kKernelFaults || defect == Defect::kKernelHangs;
  }

  Device device;
  Kernels kernels;
  std::map<const void*, size_t> reserved_shared_bytes;  // By a kernel's stub.
  Options options;
  Defect defect = Defect::kNone;
  uint64_t launches = 0;
};

// Keeps other threads out of the context, and kernels from running.
class LockedContext {
 public:
  LockedContext();
  ~LockedContext();
  LockedContext(const LockedContext&) = delete;
  LockedContext& operator=(const LockedContext&) = delete;

  Context& operator*() const;
  Context* operator->() const { return &**this; }

 private:
  std::unique_lock<std::mutex> lock_;
};

// Ends the process. An error code would not do: the daemon is built to get over a GPU's failure.
[[noreturn]] void abort_with(const std::exception& fault);

}  // namespace agentgpu::emulator
