#include "device/cuda/cuda_backend.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "device/host/parking.hpp"
#include "shm/atomics.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::device {
namespace {

// While this thread is held up, by the disk say, the kernel may be waiting for it. That is not its fault.
constexpr int64_t kLongestStepNs = 10'000'000;

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::shared_ptr<Gpu> gpu, std::chrono::nanoseconds patience, std::chrono::microseconds nap)
      : gpu_(std::move(gpu)), patience_ns_(patience.count()), nap_(nap) {}

  [[nodiscard]] std::string_view name() const override { return "cuda"; }
  [[nodiscard]] bool is_host() const override { return false; }

  Memory allocate(size_t bytes) override {
    Memory memory(usable_gpu().allocate(bytes), [this](void* address) {
      if (!may_be_running_) gpu_->free(address);
    });
    gpu_->clear(memory.get(), bytes);
    return memory;
  }

  void upload(void* to, const void* from, size_t bytes) override { usable_gpu().upload(to, from, bytes); }

  Memory share(void* host, size_t bytes) override {
    const std::span pages = shm::from_page_start(host, bytes);
    char* const first = static_cast<char*>(usable_gpu().register_host(pages.data(), pages.size()));
    return {first + (pages.size() - bytes), [this, pages](void*) {
              if (!may_be_running_) gpu_->unregister_host(pages.data());
            }};
  }

  void run(std::span<const Shard> shards, std::span<Control> controls, RoundObserver& observer) override {
    const bool is_virtual = shards[0].virtual_now_ns >= 0;
    const int64_t now_ns = tell_time(controls);
    // `FollowingClock` keeps a reading for a whole window.
    const bool sets_clock = !is_virtual && now_ns - clock_set_ns_ > FollowingClock::kWindowNs / 2;
    if (sets_clock) clock_set_ns_ = now_ns;
    const Launch launch{controls, oldest_heartbeat_ns(controls), is_virtual, sets_clock};
    usable_gpu().launch(shards, sets_clock);
    may_be_running_ = true;
    try {
      watch_until_end(launch, observer);
    } catch (const GpuError&) {
      throw;
    } catch (...) {
      abandon(launch);
      throw;
    }
    observer.watch(shm::monotonic_ns(), true);
  }

 private:
  struct Launch {
    std::span<Control> controls;
    int64_t earlier_heartbeat_ns;
    bool is_virtual;
    bool sets_clock;
  };

  void watch_until_end(const Launch& launch, RoundObserver& observer) {
    const std::span controls = launch.controls;
    int64_t looked_ns = shm::monotonic_ns();
    int64_t heartbeat_ns = launch.earlier_heartbeat_ns;
    int64_t silent_ns = 0;
    int64_t overdue_ns = 0;
    while (gpu_->is_running()) {
      if (overdue_ns > patience_ns_) throw GpuError("the kernel does not end");
      if (silent_ns > patience_ns_) throw GpuError("the kernel's heartbeat has stopped");
      const int64_t now_ns = tell_time(controls);
      observer.watch(now_ns, true);
      const int64_t step_ns = std::min(now_ns - std::exchange(looked_ns, now_ns), kLongestStepNs);
      const int64_t last_ns = std::exchange(heartbeat_ns, oldest_heartbeat_ns(controls));
      silent_ns = heartbeat_ns == last_ns ? silent_ns + step_ns : 0;
      const bool should_end = launch.is_virtual || is_told_to_leave(controls);
      if (should_end) overdue_ns += step_ns;
      const bool is_awaited = launch.sets_clock && heartbeat_ns == launch.earlier_heartbeat_ns;
      if (!is_awaited && (should_end || !observer.doze())) std::this_thread::sleep_for(nap_);
    }
    may_be_running_ = false;
  }

  // The observer has failed, as on a disk error. A kernel that stayed would hold the GPU, and go on writing
  // to memory that its owners are about to give up.
  void abandon(const Launch& launch) try {
    give_command(launch.controls, Control::kStop, true);
    NoObserver nobody;
    watch_until_end(launch, nobody);
  } catch (const GpuError&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report.
  }

  static int64_t tell_time(std::span<Control> controls) {
    const int64_t now_ns = shm::monotonic_ns();
    // It publishes nothing else.
    for (Control& control : controls) shm::store(control.host_ns, now_ns, std::memory_order_relaxed);
    return now_ns;
  }

  static int64_t oldest_heartbeat_ns(std::span<const Control> controls) {
    int64_t oldest_ns = kNever;
    for (const Control& control : controls)
      oldest_ns = std::min(oldest_ns, shm::load(control.heartbeat_ns, std::memory_order_relaxed));
    return oldest_ns;
  }

  Gpu& usable_gpu() {
    if (may_be_running_) throw GpuError("the GPU is lost to this process");
    return *gpu_;
  }

  std::shared_ptr<Gpu> gpu_;
  int64_t patience_ns_;
  std::chrono::microseconds nap_;
  int64_t clock_set_ns_ = -FollowingClock::kWindowNs;
  // Stays set after a failure. Freeing would then wait for ever, so the memory goes with the process.
  bool may_be_running_ = false;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(std::shared_ptr<Gpu> gpu, std::chrono::milliseconds patience,
                                           std::chrono::microseconds nap) {
  return std::make_unique<CudaBackend>(std::move(gpu), patience, nap);
}

}  // namespace agentgpu::device
