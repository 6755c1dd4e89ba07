#pragma once

#include <functional>
#include <memory>

#include "device/host/engine.hpp"

namespace agentgpu::daemon {

// What a daemon will ask of its engine.
struct EngineUse {
  device::Settings settings = {};
  bool is_durable = false;
};

using MakeBackend = std::function<std::unique_ptr<device::Backend>()>;

// Plays a few thousand steps on the backend and on the CPU engine, and throws if they decide differently.
// They make every kind of round that such a daemon does: short and full, with timers, workers, a listing and
// a watch, and if it has them, with its policy's releases and with a journal, from which it restarts.
// Last, a timer must fire on the real clock.
void self_test(const MakeBackend& make_backend, const EngineUse& use);

}  // namespace agentgpu::daemon
