// `agentgpuctl top`: from the status page alone, so it costs the daemon nothing and outlasts it.
#include <unistd.h>

#include <chrono>
#include <thread>

#include "ctl/monitor/facts.hpp"
#include "ctl/monitor/monitor.hpp"
#include "ctl/monitor/status_page.hpp"
#include "ctl/monitor/terminal.hpp"
#include "ctl/monitor/view.hpp"
#include "ctl/output/units.hpp"
#include "shm/atomics.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::ctl {
namespace monitor {
namespace {

// Without a sample to show, the next snapshot is read this soon.
constexpr int64_t kFirstIntervalNs = 200'000'000;
constexpr size_t kTrendSamples = 512;

// Mapped anew each time, since a restarted daemon has a new file.
shm::Snapshot read_snapshot(const std::string& socket) {
  return with_figures(shm::take_snapshot(*map_status_page(socket)));
}

Sample sample_once(const std::string& socket, int64_t interval_ns) {
  Sample sample{{}, read_snapshot(socket)};
  while (sample.before.started_ns != sample.now.started_ns) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(interval_ns));
    sample = {std::move(sample.now), read_snapshot(socket)};
  }
  return sample;
}

Json rates_json(const Sample& sample) {
  Json rates = Json::object();
  rates.set("steps", sample.step_rate());
  for (size_t i = 0; i < shm::kCounterNames.size(); ++i) rates.set(shm::kCounterNames[i], sample.rate(i));
  return rates.set("kernel_launches", sample.per_second(sample.now.launches - sample.before.launches));
}

Json journal_json(const Sample& sample) {
  const shm::Snapshot::Journal& journal = *sample.now.journal;
  Json object = Json::object();
  object.set("bytes", journal.figures.bytes).set("unsynced_bytes", journal.figures.unsynced_bytes);
  object.set("lag_ns", journal.lag_ns).set("commits_per_second", sample.commit_rate());
  return object.set("commit_ns", percentiles_json(sample.commit_time()));
}

Json events_json(const Sample& sample) {
  Json events = Json::object();
  for (size_t fate = 0; fate < shm::kWaiting; ++fate) events.set(shm::kFateNames[fate], sample.events(fate));
  return events.set("waiting", (*sample.now.ledger)[shm::kWaiting]);
}

Json routes_json(const Sample& sample) {
  Json rows = Json::array();
  for (const Sample::Route& route : sample.routes()) {
    Json row = Json::object();
    row.set("route", route.label).set("steps_per_second", sample.per_second(route.steps));
    row.set("cohorts_per_second", sample.per_second(route.cohorts));
    rows.push(row.set("mean", route.mean()).set("largest", route.ever->largest));
  }
  return rows;
}

Json amounts_json(const shm::Snapshot& now) {
  Json rows = Json::array();
  for (const shm::Snapshot::Amount& amount : now.amounts) {
    const shm::AmountName name(amount.key);
    Json row = Json::object();
    row.set("name", name.text).set("namespace", amount.space);
    row.set("spent", name.in_units(amount.spent)).set("held", name.in_units(amount.held));
    rows.push(row.set("calls", amount.holders).set("waiting", amount.waiting));
  }
  return rows;
}

Json sample_json(const Sample& sample) {
  const shm::Snapshot& now = sample.now;
  Json object = Json::object();
  object.set("interval_ns", now.taken_ns - sample.before.taken_ns);
  object.set("engine", now.engine).set("shards", now.shards);
  object.set("state", sample.engine_state()).set("draining", now.is_draining);
  object.set("heartbeat_age_ms", heartbeat_age_ms(now));
  object.set("sessions", now.totals[shm::kSessions]).set("sessions_max", now.sessions_max);
  object.set("per_second", rates_json(sample)).set("latency_ns", percentiles_json(sample.latency()));
  object.set("timers", timers_json(now));
  if (now.cluster) object.set("cluster", cluster_json(*now.cluster));
  if (now.journal) object.set("journal", journal_json(sample));
  if (sample.has_ledger()) object.set("events", events_json(sample));
  object.set("clients", clients_json(now)).set("routes", routes_json(sample));
  object.set("amounts", amounts_json(now));
  return object.set("queues", queues_json(now)).set("programs", programs_json(now));
}

// Follows whichever daemon is at the socket. Throws if there is none to begin with.
class Sampler {
 public:
  explicit Sampler(std::string socket) : socket_(std::move(socket)), sample_{{}, read_snapshot(socket_)} {}

  [[nodiscard]] bool has_sample() const {
    return error_.empty() && sample_.before.started_ns == sample_.now.started_ns;
  }

  void update() {
    try {
      shm::Snapshot next = read_snapshot(socket_);
      sample_ = {std::move(sample_.now), std::move(next)};
      error_.clear();
    } catch (const std::runtime_error& error) {
      error_ = error.what();
    }
    if (!has_sample()) return;
    extend(trends_.step_rate, sample_.step_rate());
    extend(trends_.p99_ns, static_cast<double>(sample_.latency().quantile_ns(0.99).value_or(0)));
  }

  [[nodiscard]] Lines view(const Window& window) const {
    if (has_sample()) return live_view(sample_, trends_, window);
    if (error_.empty()) return {};
    const std::string age = brief_age(shm::monotonic_ns() - sample_.now.taken_ns);
    return notice_view("GONE: last seen " + age + " ago. Waiting for the daemon to come back.", error_,
                       window);
  }

 private:
  static void extend(std::deque<double>& trend, double value) {
    trend.push_back(value);
    if (trend.size() > kTrendSamples) trend.pop_front();
  }

  std::string socket_;
  Sample sample_;
  Trends trends_;
  std::string error_;  // Why the last update failed.
};

void show_live(const std::string& socket, int64_t interval_ns) {
  Sampler sampler(socket);
  const Terminal terminal;
  for (;;) {
    const int64_t pause_ns = sampler.has_sample() ? interval_ns : std::min(interval_ns, kFirstIntervalNs);
    const int64_t next_ns = shm::monotonic_ns() + pause_ns;
    Terminal::Event event = Terminal::Event::kResize;
    while (event == Terminal::Event::kResize) {
      terminal.show(sampler.view(terminal.window()));
      event = Terminal::wait(next_ns);
    }
    if (event == Terminal::Event::kQuit) return;
    sampler.update();
  }
}

}  // namespace
}  // namespace monitor

int run_top(const Options& options, const TopOptions& top) {
  const std::string socket = shm::socket_path(options.socket);
  if (options.json) {
    monitor::sample_json(monitor::sample_once(socket, top.interval_ns)).print();
  } else if (top.once || ::isatty(STDOUT_FILENO) == 0 || ::isatty(STDIN_FILENO) == 0) {
    print_lines(monitor::plain_view(monitor::sample_once(socket, top.interval_ns)));
  } else {
    monitor::show_live(socket, top.interval_ns);
  }
  return kDone;
}

}  // namespace agentgpu::ctl
