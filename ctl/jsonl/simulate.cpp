// `agentgpuctl simulate FILE...`: JSON Lines through the real scheduler, on a virtual clock.
#include <fmt/format.h>

#include <optional>
#include <stdexcept>

#include "core/local_service.hpp"
#include "ctl/commands.hpp"
#include "ctl/jsonl/link.hpp"
#include "ctl/jsonl/request.hpp"
#include "ctl/programs/source.hpp"
#include "device/cpu/cpu_backend.hpp"
#include "program/compile.hpp"

namespace agentgpu::ctl {
namespace {

constexpr uint32_t kSessionsMax = 1 << 20;

class LocalTransport final : public Transport {
 public:
  void load(const std::string& file) { service_.load(program::compile(read_program(file), file)); }

  Name find_name(const std::string& text) override { return channel_.find_name(text); }
  std::string_view name_text(Name name) override { return channel_.name_text(name); }

  Decision exchange(const Input& input, const OnNotice& on_notice) override {
    if (const char* problem = client::problem_with(input)) throw Refusal(problem);
    channel_.submit({&input, 1});
    const std::optional<Decision> decision = drain(on_notice);
    if (!decision) throw std::logic_error("the scheduler left an input unanswered");
    return *decision;
  }

  void finish_line(const OnNotice& on_notice) override { drain(on_notice); }

  void pass_time(int64_t duration_ms, const OnNotice& on_notice) override {
    constexpr int64_t kClockMsMax = core::LocalService::kClockMsMax;
    if (duration_ms > kClockMsMax - service_.now_ms()) {
      throw Refusal(
          fmt::format("'wait_ms' would take the virtual clock past its limit of {} ms", kClockMsMax));
    }
    const int64_t until_ms = service_.now_ms() + duration_ms;
    for (bool further = true; further;) {
      further = service_.advance(until_ms);
      drain(on_notice);
    }
  }

  void await_input(const OnNotice& /*on_notice*/) override {}

 private:
  // Reads up to an input's decision, or until the ring is empty and the scheduler has nothing more that
  // had to wait for room.
  std::optional<Decision> drain(const OnNotice& on_notice) {
    for (Decision decision;;) {
      if (channel_.poll({&decision, 1}) == 0) {
        service_.run();
        if (channel_.poll({&decision, 1}) == 0) return std::nullopt;
      }
      if ((decision.flags & AGENTGPU_NOTICE) == 0) return decision;
      on_notice(decision);
    }
  }

  core::LocalService service_{device::make_cpu_backend(), {.sessions_max = kSessionsMax}};
  client::Channel& channel_ = service_.connect();
};

}  // namespace

int run_simulate(const std::vector<std::string>& files) {
  LocalTransport link;
  for (const std::string& file : files) link.load(file);
  return drive(link);
}

}  // namespace agentgpu::ctl
