#include "device/cpu/cpu_backend.hpp"

#include <array>
#include <cstring>
#include <optional>

#include "device/cpu/cpu_team.hpp"
#include "device/cpu/shard_threads.hpp"
#include "device/host/parking.hpp"
#include "device/scheduler.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::device {
namespace {

class CpuBackend final : public HostBackend {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu"; }

  void run(std::span<const Shard> shards, std::span<Control> controls, RoundObserver& observer) override {
    // Teams that are sure to leave can run one after another.
    if (shards.size() == 1 || shards.front().virtual_now_ns >= 0 || is_told_to_leave(controls)) {
      for (const Shard& shard : shards) serve(shard, observer);
    } else {
      threads_for(shards.size())
          .run([&](uint32_t shard, RoundObserver& own) { serve(shards[shard], own); }, observer);
    }
  }

  std::span<std::thread> threads(uint32_t shards) override {
    return shards == 1 ? std::span<std::thread>() : threads_for(shards).threads();
  }

 private:
  struct alignas(shm::kApart) ShardTeam {
    CpuTeam team;
  };

  ShardThreads& threads_for(size_t shards) {
    return threads_ ? *threads_ : threads_.emplace(static_cast<uint32_t>(shards));
  }

  // One copy of the scheduler, so that its sections have one caller and are inlined.
  [[gnu::noinline]] void serve(const Shard& shard, RoundObserver& observer) {
    std::unique_ptr<ShardTeam>& own = teams_[shard.number];
    if (own == nullptr) own = std::make_unique<ShardTeam>();
    Scheduler<CpuTeam>(own->team, shard).serve([&](int64_t now_ns, bool made_progress) {
      observer.watch(now_ns, made_progress);
    });
  }

  std::array<std::unique_ptr<ShardTeam>, limits::kShards> teams_;
  std::optional<ShardThreads> threads_;
};

}  // namespace

Memory HostBackend::allocate(size_t bytes) { return shm::map_private(bytes); }

void HostBackend::upload(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

Memory HostBackend::share(void* host, size_t /*bytes*/) {
  return {host, [](void*) {}};
}

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace agentgpu::device
