#include "device/cpu_backend.hpp"

#include <cstring>

#include "device/cpu_team.hpp"
#include "device/scheduler.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::device {
namespace {

class CpuBackend final : public HostBackend {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu"; }

  void run(const Shard& shard, Control& /*control*/, Watcher& watcher) override {
    Scheduler<CpuTeam>(team_, shard).serve([&](int64_t now_ns, bool made_progress) {
      watcher.watch(now_ns, made_progress);
    });
  }

 private:
  CpuTeam team_;
};

}  // namespace

Memory HostBackend::allocate(size_t bytes) { return shm::map_private(bytes); }

void HostBackend::upload(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

Memory HostBackend::share(void* host, size_t /*bytes*/) {
  return {host, [](void*) {}};
}

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace agentgpu::device
