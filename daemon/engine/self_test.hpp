// The test that a GPU must pass before the daemon uses it.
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

// Runs a few thousand steps on the backend and on the CPU engine, and throws if they decide differently. The
// steps make every kind of round that the daemon will: short and full, with timers, workers, a listing and a
// watch. They also use its policy and restart from a journal, if it has those. Last, a timer must fire on the
// real clock.
void self_test(const MakeBackend& make_backend, const EngineUse& use);

}  // namespace agentgpu::daemon
