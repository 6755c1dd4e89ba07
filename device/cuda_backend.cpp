#include "device/cuda_backend.hpp"

#include <thread>

#include "shm/atomics.hpp"

namespace agentgpu::device {
namespace {

// A GPU can't wake a process, so the host looks this often for sleeping clients with decisions.
constexpr std::chrono::microseconds kNap{20};

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::shared_ptr<Gpu> gpu, std::chrono::nanoseconds patience)
      : gpu_(std::move(gpu)), patience_ns_(patience.count()) {}

  [[nodiscard]] std::string_view name() const override { return "cuda"; }

  Memory allocate(size_t bytes) override {
    Memory memory(usable_gpu().allocate(bytes), [this](void* address) {
      if (!may_be_running_) gpu_->free(address);
    });
    gpu_->clear(memory.get(), bytes);
    return memory;
  }

  void upload(void* to, const void* from, size_t bytes) override { usable_gpu().upload(to, from, bytes); }

  Memory share(void* host, size_t bytes) override {
    return {usable_gpu().register_host(host, bytes), [this, host](void*) {
              if (!may_be_running_) gpu_->unregister_host(host);
            }};
  }

  void run(const Shard& shard, Control& control, Watcher& watcher) override {
    int64_t give_up_ns = kNever;
    tell_time(control);
    usable_gpu().launch(shard);
    may_be_running_ = true;
    while (gpu_->is_running()) {
      const int64_t now_ns = tell_time(control);
      watcher.watch(now_ns, true);
      const bool should_end =
          shard.virtual_now_ns >= 0 || shm::load(control.stop, std::memory_order_relaxed) != 0;
      if (should_end && give_up_ns == kNever) give_up_ns = now_ns + patience_ns_;
      if (now_ns > give_up_ns && gpu_->is_running()) throw GpuError("the kernel does not end");
      std::this_thread::sleep_for(kNap);
    }
    may_be_running_ = false;
    watcher.watch(shm::monotonic_ns(), true);
  }

 private:
  static int64_t tell_time(Control& control) {
    const int64_t now_ns = shm::monotonic_ns();
    shm::store(control.host_ns, now_ns, std::memory_order_relaxed);  // It publishes nothing else.
    return now_ns;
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
