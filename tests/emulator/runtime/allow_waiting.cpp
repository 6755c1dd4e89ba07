// For programs whose kernels end by themselves.
#include "tests/emulator/runtime/context.hpp"

namespace {

[[maybe_unused]] const bool kMayWait = agentgpu::emulator::LockedContext()->options.may_wait = true;

}  // namespace
