#include "device/cuda_backend.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "shm/atomics.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::device {
namespace {

// While this thread is held up, by the disk say, the kernel may be waiting for it. That is not its fault.
constexpr int64_t kLongestStepNs = 10'000'000;

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::shared_ptr<Gpu> gpu, std::chrono::nanoseconds patience)
      : gpu_(std::move(gpu)), patience_ns_(patience.count()) {}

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

  void run(std::span<const Shard> shards, std::span<Control> controls, Watcher& watcher) override {
    int64_t looked_ns = tell_time(controls);
    usable_gpu().launch(shards);
    may_be_running_ = true;
    int64_t heartbeat_ns = 0;
    int64_t silent_ns = 0;
    int64_t overdue_ns = 0;
    while (gpu_->is_running()) {
      if (overdue_ns > patience_ns_) throw GpuError("the kernel does not end");
      if (silent_ns > patience_ns_) throw GpuError("the kernel's heartbeat has stopped");
      const int64_t now_ns = tell_time(controls);
      watcher.watch(now_ns, true);
      const int64_t step_ns = std::min(now_ns - std::exchange(looked_ns, now_ns), kLongestStepNs);
      const int64_t last_ns = std::exchange(heartbeat_ns, oldest_heartbeat_ns(controls));
      silent_ns = heartbeat_ns == last_ns ? silent_ns + step_ns : 0;
      if (shards[0].virtual_now_ns >= 0 || shm::load(controls[0].orders, std::memory_order_relaxed) != 0)
        overdue_ns += step_ns;
      std::this_thread::sleep_for(kNap);
    }
    may_be_running_ = false;
    watcher.watch(shm::monotonic_ns(), true);
  }

 private:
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
  // Stays set after a failure. Freeing would then wait for ever, so the memory goes with the process.
  bool may_be_running_ = false;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(std::shared_ptr<Gpu> gpu, std::chrono::milliseconds patience) {
  return std::make_unique<CudaBackend>(std::move(gpu), patience);
}

}  // namespace agentgpu::device
