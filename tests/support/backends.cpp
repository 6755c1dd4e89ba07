#include "tests/support/backends.hpp"

#include <cstdlib>

#include "device/cpu/cpu_backend.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/scheduler.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/shuffled_team.hpp"

namespace agentgpu::test {
namespace {

template <typename Team>
class ShuffledBackend final : public device::HostBackend {
 public:
  explicit ShuffledBackend(uint64_t seed) : team_(seed) {}

  [[nodiscard]] std::string_view name() const override { return "shuffled"; }

  void run(std::span<const device::Shard> shards, std::span<device::Control> /*controls*/,
           device::RoundObserver& watcher) override {
    for (const device::Shard& shard : shards) {
      device::Scheduler<Team>(team_, shard).serve([&](int64_t now_ns, bool made_progress) {
        watcher.watch(now_ns, made_progress);
      });
    }
  }

 private:
  Team team_;
};

}  // namespace

std::vector<TeamKind> teams() {
  if (::secure_getenv("AGENTGPU_TEST_KERNEL") != nullptr) return {TeamKind::kKernel};
#ifdef AGENTGPU_THREAD_SANITIZED
  return {TeamKind::kCpu};  // The others start no thread that it doesn't.
#else
  return {TeamKind::kCpu, TeamKind::kShuffled, TeamKind::kKernelOnHost};
#endif
}

std::unique_ptr<device::Backend> make_backend(TeamKind team, uint64_t seed) {
  if (team == TeamKind::kCpu) return device::make_cpu_backend();
  if (team == TeamKind::kShuffled) return std::make_unique<ShuffledBackend<ShuffledTeam>>(seed);
  if (team == TeamKind::kKernelOnHost) return std::make_unique<ShuffledBackend<KernelShapedTeam>>(seed);
  return device::make_cuda_backend(shared_gpu(seed), std::chrono::minutes(1));
}

}  // namespace agentgpu::test
