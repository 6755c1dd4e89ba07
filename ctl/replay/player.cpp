#include "ctl/replay/player.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <vector>

#include "ctl/output/progress.hpp"

namespace agentgpu::ctl::replay {
namespace {

constexpr size_t kBurst = 256;  // Inputs or decisions at a time, so that neither holds up the other.

constexpr Session session_numbered(uint32_t number) { return {number, 0}; }

Percentiles percentiles_of(std::vector<int64_t>& samples_ns) {
  const auto percentile = [&](int64_t percent) {
    const auto nth = samples_ns.begin() + (std::ssize(samples_ns) * percent - 1) / 100;
    std::ranges::nth_element(samples_ns, nth);
    return *nth;
  };
  return {percentile(50), percentile(99), percentile(100)};
}

// Counts the events that were answered on time and at the same instant as K - 1 others of their route. On the
// virtual clock no ledger can rightly claim more.
class CohortCounter {
 public:
  CohortCounter(size_t routes, const shm::Policy& policy) : groups_(routes), policy_(policy) {}

  void add(uint32_t route, int64_t now_ns, int64_t latency_ns) {
    Group& group = groups_[route];
    if (group.at_ns != now_ns) group = {.at_ns = now_ns};
    ++group.size;
    group.uncounted += latency_ns <= policy_.deadline_ns ? 1 : 0;
    if (group.size >= policy_.min_batch) together_ += std::exchange(group.uncounted, 0);
  }

  [[nodiscard]] uint64_t together() const { return together_; }

 private:
  struct Group {
    int64_t at_ns = 0;
    uint32_t size = 0;
    uint32_t uncounted = 0;
  };

  std::vector<Group> groups_;  // The latest, by route.
  shm::Policy policy_;
  uint64_t together_ = 0;
};

class Player {
 public:
  Player(harness::Harness& harness, const harness::Setup& setup, const plan::Load& load, const Script& script)
      : harness_(harness), policy_(setup.policy), clients_(setup.clients), load_(load), script_(script) {
    const auto routes = static_cast<uint32_t>(load.routes.size());
    for (uint32_t route = 0; route < routes; ++route) events_.push_back(harness.name(event_name(route)));
    for (uint32_t bank = 0; bank * kBankRoutes < routes; ++bank)
      banks_.push_back(harness.name(bank_name(bank)));
  }

  Outcome play() {
    for (uint32_t client = 0; client < clients_; ++client) open_sessions(client);
    Outcome outcome;
    const int64_t cpu_before_ns = start();
    send_all();
    outcome.cpu_ns = harness_.cpu_ns() - cpu_before_ns;
    outcome.ledger = harness_.ledger();
    while (collect()) {  // Any decision now is one too many.
    }
    outcome.answered_late =
        std::ranges::count_if(latencies_ns_, [&](int64_t ns) { return ns > policy_.deadline_ns; });
    outcome.latency = percentiles_of(latencies_ns_);
    outcome.lag = percentiles_of(lags_ns_);
    check_ledger(outcome);
    return outcome;
  }

 private:
  void open_sessions(uint32_t client) {
    const Name program = harness_.name("replay");
    std::array<std::array<Value, 2>, kBurst> vars{};
    std::vector<Input> inputs;
    for (uint32_t session = client; session < load_.sessions; inputs.clear()) {
      for (; session < load_.sessions && inputs.size() < kBurst; session += clients_) {
        const Expected& expected = script_.opens[session];
        vars[inputs.size()] = {{{digest_, expected.digest}, {bank_, expected.bank}}};
        inputs.emplace_back(open(session_numbered(session), program, vars[inputs.size()])).tag = session;
      }
      harness::exchange(harness_, client, inputs, decisions_);
      for (const Decision& decision : std::span(decisions_).first(inputs.size())) {
        if (decision.tag >= load_.sessions) fail_on_stray(decision);
        check(decision, decision.tag, script_.opens[decision.tag]);
      }
      harness_.wait(harness_.now_ns());
    }
  }

  // Waits for the first event's time, and returns the CPU time so far.
  int64_t start() {
    const int64_t window_ns = policy_.kind == shm::Policy::Kind::kWindow ? policy_.deadline_ns : 0;
    shift_ns_ = harness_.now_ns() - load_.events.front().time_ns;
    // The scheduler's windows must fall on the load's.
    if (window_ns > 0) shift_ns_ += (window_ns - shift_ns_ % window_ns) % window_ns;
    while (harness_.now_ns() < due_ns(0)) {
      if (!collect()) harness_.wait(due_ns(0));
    }
    return harness_.cpu_ns();
  }

  [[nodiscard]] int64_t due_ns(size_t event) const { return load_.events[event].time_ns + shift_ns_; }

  void send_all() {
    const size_t count = load_.events.size();
    Progress progress(fmt::format("Replaying under {}", policy_.name()), count);
    for (uint32_t turn = 0; answered_ < count; ++turn) {
      if (!harness_.is_virtual() || turn % 4096 == 0) progress.update(answered_);
      const bool is_blocked = !send_due();
      const bool has_read = collect();
      const int64_t given_up_ns = last_sent_ns_ + policy_.deadline_ns + harness::kSilenceNsMax;
      if (!has_read && answered_ < sent_ && harness_.now_ns() >= given_up_ns) fail_on_silence();
      const int64_t next_ns = sent_ < count && !is_blocked ? due_ns(sent_) : given_up_ns;
      harness_.wait(has_read ? harness_.now_ns() : next_ns);
    }
  }

  // Returns false if a ring was full.
  bool send_due() {
    for (const int64_t now_ns = harness_.now_ns(); sent_ < load_.events.size() && due_ns(sent_) <= now_ns;
         ++sent_) {
      const plan::Event& event = load_.events[sent_];
      const std::array fields{Value{value_, sent_}, Value{bank_, script_.events[sent_].bank}};
      Input input = agentgpu::event(session_numbered(event.session), events_[event.route], fields);
      input.tag = sent_;
      if (harness_.submit(event.session % clients_, {&input, 1}) == 0) return false;
      last_sent_ns_ = harness_.now_ns();
      lags_ns_[sent_] = last_sent_ns_ - due_ns(sent_);
    }
    return true;
  }

  // Returns whether there was any decision.
  bool collect() {
    const uint32_t before = answered_;
    for (uint32_t client = 0; client < clients_; ++client) {
      const std::span decisions = harness_.poll(client, decisions_);
      const int64_t now_ns = decisions.empty() ? 0 : harness_.now_ns();
      for (const Decision& decision : decisions) take(decision, now_ns);
    }
    return answered_ > before;
  }

  void take(const Decision& decision, int64_t now_ns) {
    if (decision.tag >= sent_) fail_on_stray(decision);
    const plan::Event& event = load_.events[decision.tag];
    const Expected& expected = script_.events[decision.tag];
    if (const uint32_t wanted = ++steps_seen_[event.session]; expected.steps != wanted) {
      throw std::runtime_error(fmt::format("in session {}, event {} was answered {}", event.session,
                                           expected.steps,
                                           expected.steps < wanted ? "twice" : "before an earlier one"));
    }
    check(decision, event.session, expected);
    latencies_ns_[decision.tag] = now_ns - due_ns(decision.tag);
    counter_.add(event.route, now_ns, latencies_ns_[decision.tag]);
    ++answered_;
  }

  void check(const Decision& decision, uint32_t session, const Expected& expected) const {
    const Session key = session_numbered(session);
    const bool is_in_place = decision.session.low == key.low && decision.session.high == key.high &&
                             decision.state == banks_[expected.bank] && decision.flags == AGENTGPU_REPORT;
    if (is_in_place && decision.status == AGENTGPU_APPLIED && value_of(decision, steps_) == expected.steps &&
        value_of(decision, digest_) == expected.digest)
      return;
    throw std::runtime_error(
        fmt::format("in session {}, step {} is wrong: expected applied, steps {}, digest {}; got {}{}",
                    session, expected.steps, expected.steps, expected.digest, describe(decision),
                    is_in_place ? "" : ", with another key, state or flags"));
  }

  [[nodiscard]] std::string describe(const Decision& decision) const {
    if (decision.status == AGENTGPU_REFUSED)
      return fmt::format("refused ({})", agentgpu_reason_text(decision.reason));
    return fmt::format("{}, steps {}, digest {}", agentgpu_status_text(decision.status),
                       value_of(decision, steps_).value_or(-1), value_of(decision, digest_).value_or(-1));
  }

  [[noreturn]] void fail_on_stray(const Decision& decision) const {
    throw std::runtime_error(fmt::format("a decision answers nothing that was sent: {}", describe(decision)));
  }

  [[noreturn]] void fail_on_silence() const {
    size_t i = 0;
    while (script_.events[i].steps <= steps_seen_[load_.events[i].session]) ++i;
    throw std::runtime_error(fmt::format("in session {}, event {} was never answered",
                                         load_.events[i].session, script_.events[i].steps));
  }

  void check_ledger(const Outcome& outcome) const {
    using namespace shm;
    const Ledger::Entries& ledger = outcome.ledger;
    const bool adds_up = ledger[kAdmitted] == answered_ && ledger[kRefusedEvent] + ledger[kWaiting] == 0 &&
                         ledger[kInCohort] + ledger[kFallback] + ledger[kLate] == answered_;
    if (!adds_up) {
      throw std::runtime_error(fmt::format(
          "the ledger does not add up to the {} events that were answered: {} admitted, {} in cohorts, {} "
          "fallbacks, {} late, {} refused, {} waiting",
          answered_, ledger[kAdmitted], ledger[kInCohort], ledger[kFallback], ledger[kLate],
          ledger[kRefusedEvent], ledger[kWaiting]));
    }
    // Only there is a decision read at the instant that its step started.
    if (harness_.is_virtual() &&
        (ledger[kInCohort] > counter_.together() || ledger[kLate] != outcome.answered_late)) {
      throw std::runtime_error(
          fmt::format("the ledger has {} events in cohorts and {} late, but the clients saw {} and {}",
                      ledger[kInCohort], ledger[kLate], counter_.together(), outcome.answered_late));
    }
  }

  harness::Harness& harness_;
  shm::Policy policy_;
  uint32_t clients_;
  const plan::Load& load_;
  const Script& script_;

  Name steps_ = harness_.name("steps");
  Name digest_ = harness_.name("digest");
  Name bank_ = harness_.name("bank");
  Name value_ = harness_.name("value");
  std::vector<Name> events_;  // By route.
  std::vector<Name> banks_;

  int64_t shift_ns_ = 0;  // From the load's clock to the harness's.
  int64_t last_sent_ns_ = 0;
  uint32_t sent_ = 0;
  uint32_t answered_ = 0;
  // Sized now, so that no page is first touched while the clock runs.
  std::vector<uint32_t> steps_seen_ = std::vector<uint32_t>(load_.sessions);
  std::vector<int64_t> latencies_ns_ = std::vector<int64_t>(load_.events.size());
  std::vector<int64_t> lags_ns_ = std::vector<int64_t>(load_.events.size());
  std::vector<Decision> decisions_ = std::vector<Decision>(kBurst);
  CohortCounter counter_{load_.routes.size(), policy_};
};

}  // namespace

uint32_t clients_for(const plan::Load& load, int64_t deadline_ns) {
  size_t peak = 0;
  for (size_t first = 0, last = 0; last < load.events.size(); ++last) {
    while (load.events[last].time_ns - load.events[first].time_ns > deadline_ns) ++first;
    peak = std::max(peak, last - first + 1);
  }
  return static_cast<uint32_t>(std::min<size_t>(peak / (limits::kInputSlots / 2) + 1, harness::kClientsMax));
}

Outcome play(harness::Harness& harness, const harness::Setup& setup, const plan::Load& load,
             const Script& script) {
  return Player(harness, setup, load, script).play();
}

}  // namespace agentgpu::ctl::replay
