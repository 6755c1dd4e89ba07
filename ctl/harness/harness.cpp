#include "ctl/harness/harness.hpp"

#include <algorithm>
#include <ctime>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "core/local_service.hpp"
#include "device/cpu/cpu_backend.hpp"
#include "program/compile.hpp"
#include "shm/ledger.hpp"

namespace agentgpu::ctl::harness {
namespace {

class VirtualHarness final : public Harness {
 public:
  explicit VirtualHarness(const Setup& setup)
      : service_(device::make_cpu_backend(),
                 device::Settings{.sessions_max = setup.sessions, .policy = setup.policy}) {
    service_.load(program::compile(setup.program, setup.file));
    for (uint32_t i = 0; i < setup.clients; ++i) channels_.push_back(&service_.connect());
  }

  [[nodiscard]] bool is_virtual() const override { return true; }
  [[nodiscard]] std::string engine() const override { return "cpu"; }
  [[nodiscard]] std::string engine_reason() const override {
    return "the virtual clock runs in this process";
  }
  Name name(const std::string& text) override { return channels_.front()->find_name(text); }

  size_t submit(uint32_t client, std::span<const Input> inputs) override {
    has_work_ = true;
    return channels_[client]->submit(inputs);
  }

  std::span<Decision> poll(uint32_t client, std::span<Decision> buffer) override {
    if (std::exchange(has_work_, false)) service_.run();
    const size_t count = channels_[client]->poll(buffer);
    has_work_ = count > 0;  // It may have been waiting for the room.
    return buffer.first(count);
  }

  [[nodiscard]] int64_t now_ns() const override { return service_.now_ns(); }

  void wait(int64_t until_ns) override {
    if (!std::exchange(has_work_, true)) service_.skip_to_ns(until_ns);
  }

  shm::Ledger::Entries ledger() override { return shm::read_ledger(service_.counters().ledger).value(); }
  [[nodiscard]] int64_t cpu_ns() const override { return std::clock() * (1'000'000'000 / CLOCKS_PER_SEC); }
  void stop() override {}

 private:
  core::LocalService service_;
  std::vector<client::Channel*> channels_;
  bool has_work_ = false;
};

}  // namespace

std::unique_ptr<Harness> make_virtual(const Setup& setup) { return std::make_unique<VirtualHarness>(setup); }

void exchange(Harness& harness, uint32_t client, std::span<const Input> inputs, std::span<Decision> answers) {
  // In empty polls. The engine may be on our core, and must not be timed as it waits for that.
  constexpr uint32_t kYieldPeriod = 1 << 8;
  constexpr uint32_t kSpinsMax = 1 << 17;
  const auto is_notice = [](const Decision& decision) { return (decision.flags & AGENTGPU_NOTICE) != 0; };

  answers = answers.first(inputs.size());
  const int64_t until_ns = harness.now_ns() + kSilenceNsMax;
  for (uint32_t spins = 0; !answers.empty();) {
    if (!inputs.empty()) inputs = inputs.subspan(harness.submit(client, inputs));
    const std::span read = harness.poll(client, answers);
    answers = answers.subspan(read.size() - std::ranges::remove_if(read, is_notice).size());
    if (!read.empty()) continue;
    if (++spins % kYieldPeriod == 0) std::this_thread::yield();
    if (spins < kSpinsMax) continue;
    if (harness.now_ns() >= until_ns) throw std::runtime_error("the scheduler left an input unanswered");
    harness.wait(until_ns);
  }
}

}  // namespace agentgpu::ctl::harness
