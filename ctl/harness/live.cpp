#include "ctl/harness/live.hpp"

#include <poll.h>
#include <sys/prctl.h>

#include <algorithm>

#include "client/connection.hpp"
#include "ctl/harness/daemon.hpp"
#include "ctl/monitor/status_page.hpp"
#include "shm/atomics.hpp"
#include "shm/duration.hpp"

namespace agentgpu::ctl::harness {
namespace {

std::vector<std::string> daemon_flags(const Setup& setup, std::vector<std::string> flags) {
  const shm::Policy& policy = setup.policy;
  flags.insert(flags.end(), {"--max-sessions", std::to_string(setup.sessions)});
  if (policy.has_deadline()) {
    flags.insert(flags.end(),
                 {"--policy", std::string(policy.name()), "--min-batch", std::to_string(policy.min_batch),
                  "--max-batch", std::to_string(policy.max_batch), "--deadline",
                  shm::format_duration(policy.deadline_ns)});
  }
  return flags;
}

class LiveHarness final : public Harness {
 public:
  LiveHarness(const Setup& setup, const std::vector<std::string>& flags, const HeldSignals& signals)
      : signals_(signals), daemon_(flags, signals), page_(map_status_page(daemon_.socket())) {
    load(setup.file, setup.program, daemon_.socket());
    for (uint32_t i = 0; i < setup.clients; ++i)
      watched_.push_back({clients_.emplace_back(daemon_.socket()).fd(), POLLIN, 0});
    prctl(PR_SET_TIMERSLACK, 1000);  // The default would send every event up to 50 µs late.
  }

  [[nodiscard]] bool is_virtual() const override { return false; }
  [[nodiscard]] std::string engine() const override { return text_of(page_->engine); }
  [[nodiscard]] std::string engine_reason() const override { return text_of(page_->engine_reason); }
  Name name(const std::string& text) override { return clients_.front().name(text); }

  size_t submit(uint32_t client, std::span<const Input> inputs) override {
    return with_exit_cause([&] { return clients_[client].submit(inputs); });
  }

  std::span<Decision> poll(uint32_t client, std::span<Decision> buffer) override {
    return with_exit_cause([&] { return clients_[client].poll(buffer); });
  }

  [[nodiscard]] int64_t now_ns() const override { return shm::monotonic_ns(); }

  void wait(int64_t until_ns) override {
    const int64_t from_ns = now_ns();
    if (from_ns >= next_check_ns_) {
      sleep_and_check(std::chrono::milliseconds(0));
      next_check_ns_ = from_ns + kCheckPeriodNs;
    }
    if (until_ns - from_ns < kShortestSleepNs ||
        !with_exit_cause([&] { return std::ranges::all_of(clients_, &Client::arm); }))
      return;
    const timespec timeout =
        client::timespec_of(std::max<int64_t>(std::min(until_ns, next_check_ns_) - now_ns(), 0));
    ppoll(watched_.data(), watched_.size(), &timeout, nullptr);  // Whatever ends it, the caller polls.
  }

  // The page trails the engine, which brings it up to date as it parks.
  shm::Ledger::Entries ledger() override {
    for (const int64_t until_ns = now_ns() + kSilenceNsMax; now_ns() < until_ns;) {
      sleep_and_check(kLedgerPollPeriod);
      if (shm::load(page_->parked, std::memory_order_relaxed) == 0) continue;
      if (const auto entries = ledger_of(*page_)) return *entries;
    }
    throw std::runtime_error("the daemon did not come to rest, though it had answered every event");
  }

  [[nodiscard]] int64_t cpu_ns() const override { return daemon_.cpu_ns(); }

  void stop() override {
    clients_.clear();
    daemon_.stop();
  }

 private:
  static constexpr int64_t kShortestSleepNs = 10'000;  // A shorter one takes more time than it lasts.
  static constexpr int64_t kCheckPeriodNs = 100'000'000;
  static constexpr std::chrono::milliseconds kLedgerPollPeriod{10};

  void sleep_and_check(std::chrono::milliseconds duration) {
    signals_.sleep(duration);
    daemon_.check_alive();
  }

  // A client only knows that the daemon has gone. The daemon's log says why.
  template <typename Call>
  std::invoke_result_t<Call> with_exit_cause(Call call) try {
    return call();
  } catch (const Error&) {
    sleep_and_check(std::chrono::seconds(1));
    throw;
  }

  const HeldSignals& signals_;
  PrivateDaemon daemon_;
  shm::Mapped<const shm::StatusPage> page_;
  std::vector<Client> clients_;
  std::vector<pollfd> watched_;
  int64_t next_check_ns_ = 0;
};

}  // namespace

std::unique_ptr<Harness> make_live(const Setup& setup, std::vector<std::string> flags,
                                   const HeldSignals& signals) {
  return std::make_unique<LiveHarness>(setup, daemon_flags(setup, std::move(flags)), signals);
}

}  // namespace agentgpu::ctl::harness
