// The emulated GPU behind the engine's own CUDA calls, as a new process would find it, with ways to
// interfere.
#pragma once

#include <functional>

#include "device/cuda/gpu.hpp"
#include "tests/emulator/runtime/context.hpp"

namespace agentgpu::test {

using emulator::Defect;

class TestGpu final : public device::Gpu {
 public:
  TestGpu() = default;
  TestGpu(const TestGpu&) = delete;
  TestGpu& operator=(const TestGpu&) = delete;
  ~TestGpu() override {
    gpu_.reset();
    const emulator::LockedContext context;
    context->device.reset();
    context->defect = Defect::kNone;
    context->options = {};
  }

  static void set_defect(Defect defect) { emulator::LockedContext()->defect = defect; }
  static void set_options(const emulator::Options& options) { emulator::LockedContext()->options = options; }
  static uint64_t launches() { return emulator::LockedContext()->launches; }
  static bool is_busy() { return emulator::LockedContext()->device.is_busy(); }
  // Allocations and registrations that have not been given back.
  static size_t held() { return emulator::LockedContext()->device.regions(); }

  [[nodiscard]] Facts facts() const override { return shown; }
  void* allocate(size_t bytes) override { return gpu_->allocate(bytes); }
  void free(void* memory) noexcept override { gpu_->free(memory); }
  void clear(void* memory, size_t bytes) override { gpu_->clear(memory, bytes); }
  void upload(void* to, const void* from, size_t bytes) override { gpu_->upload(to, from, bytes); }
  void* register_host(void* host, size_t bytes) override { return gpu_->register_host(host, bytes); }
  void unregister_host(void* host) noexcept override { gpu_->unregister_host(host); }
  bool is_running() override { return gpu_->is_running(); }
  void launch(std::span<const device::Shard> shards, bool sets_clock) override {
    if (before_launch) before_launch(shards);
    gpu_->launch(shards, sets_clock);
  }

  Facts shown{"G"};
  std::function<void(std::span<const device::Shard>)> before_launch;

 private:
  std::shared_ptr<Gpu> gpu_ = device::open_gpu();
};

}  // namespace agentgpu::test
