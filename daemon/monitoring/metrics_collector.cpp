#include "daemon/monitoring/metrics_collector.hpp"

#include <prometheus/metric_family.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <boost/locale/encoding_utf.hpp>
#include <chrono>
#include <ctime>
#include <fstream>
#include <limits>
#include <mutex>
#include <thread>

#include "daemon/monitoring/series_table.hpp"
#include "shm/amount_name.hpp"
#include "shm/atomics.hpp"
#include "shm/snapshot.hpp"

namespace agentgpu::daemon {
namespace {

using prometheus::MetricType;
using shm::Snapshot;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// A flood of scrapes waits, and so takes little of a core.
constexpr std::chrono::milliseconds kScrapePause{20};
// Powers of two, from about a microsecond to about a minute.
constexpr uint32_t kFirstBucket = 8;
constexpr uint32_t kLastBucket = 112;

double seconds(std::integral auto ns) { return static_cast<double>(ns) / 1e9; }

// The answer to one scrape. A sample belongs to the family that was begun last.
class Exposition {
 public:
  Exposition& gauge(const char* name, const char* help) { return begin(name, help, MetricType::Gauge); }
  Exposition& counter(const char* name, const char* help) { return begin(name, help, MetricType::Counter); }

  template <typename Number>
  Exposition& sample(Number value, const Labels& labels = {}) {
    prometheus::ClientMetric& metric = families_.back().metric.emplace_back();
    metric.label = labels;
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
    return *this;
  }

  void histogram(const char* name, const char* help, const shm::Histogram& durations) {
    begin(name, help, MetricType::Histogram);
    auto& shown = families_.back().metric.emplace_back().histogram;
    for (uint32_t i = 0; i < shm::Histogram::kBuckets; ++i) {
      shown.sample_count += durations.counts[i];
      if (i % 4 == 0 && i >= kFirstBucket && i <= kLastBucket)
        shown.bucket.push_back({shown.sample_count, seconds(shm::Histogram::upper_ns(i))});
    }
    shown.bucket.push_back({shown.sample_count, std::numeric_limits<double>::infinity()});
    shown.sample_sum = seconds(durations.sum_ns);
  }

  std::vector<prometheus::MetricFamily> finish() && {
    std::erase_if(families_, [](const auto& family) { return family.metric.empty(); });
    return std::move(families_);
  }

 private:
  Exposition& begin(const char* name, const char* help, MetricType type) {
    families_.push_back({name, help, type, {}});
    return *this;
  }

  std::vector<prometheus::MetricFamily> families_;
};

void add_process(Exposition& out, double start_time_s) {
  out.gauge("process_start_time_seconds", "When the daemon started, in Unix time.").sample(start_time_s);
  out.counter("process_cpu_seconds_total", "CPU time of all the daemon's threads.")
      .sample(static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
  out.gauge("process_resident_memory_bytes", "The daemon's resident memory.");
  int64_t pages = 0;
  int64_t resident_pages = 0;
  if (std::ifstream("/proc/self/statm") >> pages >> resident_pages)
    out.sample(resident_pages * ::sysconf(_SC_PAGESIZE));
}

// A machine that does not lead has a copy of the leader's figures. A sum over machines must count them once.
bool runs_engine(const Snapshot& now) {
  return !now.cluster || (now.cluster->is_leader && now.has_figures());
}

void add_info(Exposition& out, const Snapshot& now) {
  out.gauge("agentgpu_info", "Always 1.")
      .sample(1, {{"version", AGENTGPU_VERSION},
                  {"engine", runs_engine(now) ? now.engine : "none"},
                  {"policy", std::string(runs_engine(now) ? now.policy.name() : "none")}});
}

void add_cluster(Exposition& out, const Snapshot::Cluster& cluster) {
  out.gauge("agentgpu_cluster_is_leader", "1 on the machine that leads.").sample(cluster.is_leader);
  out.gauge("agentgpu_cluster_has_leader", "1 while this machine is in touch with a leader.")
      .sample(cluster.has_leader);
  out.gauge("agentgpu_cluster_has_database", "1 while this machine can use the database.")
      .sample(cluster.has_database);
  out.gauge("agentgpu_cluster_term", "Rises by one with each new leader.").sample(cluster.term);
  out.gauge("agentgpu_cluster_machines", "Live machines, as this one last saw them.")
      .sample(cluster.machines);
  out.gauge("agentgpu_cluster_candidates", "Those of them that may lead.").sample(cluster.candidates);
  out.gauge("agentgpu_cluster_asynchronous_standby",
            "1 if the database has standbys, and none is synchronous.")
      .sample(cluster.has_asynchronous_standby);
  out.gauge("agentgpu_cluster_lost_commits_timestamp_seconds",
            "When a machine last noticed that the database had lost commits, in Unix time, or 0.")
      .sample(static_cast<double>(cluster.lost_commits_ms) / 1000);
}

void add_engine(Exposition& out, const Snapshot& now) {
  out.gauge("agentgpu_shards", "The threads or GPU blocks that divide the sessions.").sample(now.shards);
  out.gauge("agentgpu_heartbeat_age_seconds", "Since the engine last beat, which it does twice a second.")
      .sample(seconds(std::max<int64_t>(now.taken_ns - now.heartbeat_ns, 0)));
  out.gauge("agentgpu_parked", "1 while the engine sleeps for lack of work.").sample(now.is_parked);
  out.counter("agentgpu_launches_total", "Times that the engine was woken.").sample(now.launches);
  out.counter("agentgpu_rounds_total", "Rounds that did some work.").sample(now.totals[shm::kRounds]);
  out.gauge("agentgpu_draining", "1 while new sessions are refused for a drain.").sample(now.is_draining);
  out.gauge("agentgpu_reload_failed", "1 if the last reload failed.").sample(now.has_failed_reload);
  out.gauge("agentgpu_gpu_failed", "1 if this daemon came back from a failure of the GPU.")
      .sample(!now.recovered_from.empty());
}

void add_steps(Exposition& out, const Snapshot& now) {
  out.counter("agentgpu_steps_total", "Steps, by the status of their decision.");
  for (size_t i = 0; i < shm::kStatusCount; ++i)
    out.sample(now.totals[i], {{"status", std::string(shm::kCounterNames[i])}});
  out.histogram("agentgpu_latency_seconds",
                "From a submit until its decisions are in the client's ring; a sample of submits.",
                now.latency);
  out.counter("agentgpu_notices_total", "Notices sent to a session's owner for steps that it did not submit.")
      .sample(now.totals[shm::kNotices]);
  out.counter("agentgpu_notices_postponed_total", "Notices that had to wait for room in a ring.")
      .sample(now.totals[shm::kPostponed]);
  out.gauge("agentgpu_timers", "Sessions with a timer running.").sample(now.totals[shm::kTimers]);
  out.gauge("agentgpu_timer_lag_seconds", "How long the earliest timer has been due.")
      .sample(seconds(now.totals[shm::kTimerLagNs]));
}

void add_sessions(Exposition& out, const Snapshot& now) {
  out.gauge("agentgpu_sessions", "Sessions in the table, with final ones.")
      .sample(now.totals[shm::kSessions]);
  out.gauge("agentgpu_sessions_max", "The size of the table.").sample(now.sessions_max);
  out.counter("agentgpu_sessions_forgotten_total", "Final sessions that expired, or gave way to new ones.")
      .sample(now.totals[shm::kExpired], {{"cause", "expired"}})
      .sample(now.totals[shm::kEvicted], {{"cause", "evicted"}});
  out.gauge("agentgpu_space_sessions", "A namespace's sessions, but for final ones that may give way.");
  for (const auto& space : now.spaces) out.sample(space.sessions, {{"space", space.name}});
  out.gauge("agentgpu_space_sessions_max", "The most that a namespace may have.");
  for (const auto& space : now.spaces)
    out.sample(std::min<uint64_t>(space.sessions_max, now.sessions_max), {{"space", space.name}});
}

void add_clients(Exposition& out, const Snapshot& now) {
  double inputs = 0;
  double decisions = 0;
  for (const Snapshot::Client& client : now.clients) {
    inputs = std::max<double>(inputs, client.input_slots);
    decisions = std::max<double>(decisions, client.decision_slots);
  }
  out.gauge("agentgpu_clients", "Attached clients.").sample(now.clients.size());
  out.gauge("agentgpu_clients_max", "The most that can attach.").sample(limits::kClients);
  out.gauge("agentgpu_fullest_ring_ratio", "How full the fullest of the clients' rings is.")
      .sample(inputs / limits::kInputSlots, {{"ring", "input"}})
      .sample(decisions / limits::kDecisionSlots, {{"ring", "decision"}});
}

void add_ledger(Exposition& out, const Snapshot& now) {
  if (!now.ledger) return;
  out.counter("agentgpu_events_total", "Events under a deadline, by how they fared.");
  for (size_t i = shm::kInCohort; i < shm::kWaiting; ++i)
    out.sample((*now.ledger)[i], {{"fate", std::string(shm::kFateNames[i])}});
  out.gauge("agentgpu_events_waiting", "Events that wait for a cohort.").sample((*now.ledger)[shm::kWaiting]);
  out.gauge("agentgpu_deadline_seconds", "The policy's deadline.").sample(seconds(now.policy.deadline_ns));
}

void add_journal(Exposition& out, const Snapshot::Journal& journal) {
  const shm::StatusPage::Journal& figures = journal.figures;
  out.gauge("agentgpu_journal_bytes", "The size of the journal's files.").sample(figures.bytes);
  out.gauge("agentgpu_journal_unsynced_bytes", "Logged, and not yet on disk.").sample(figures.unsynced_bytes);
  out.gauge("agentgpu_journal_lag_seconds", "The age of the oldest step that is not on disk.")
      .sample(seconds(journal.lag_ns));
  out.histogram("agentgpu_journal_commit_seconds", "One write and its sync.", journal.commit_time);
  out.counter("agentgpu_journal_compactions_total", "Compactions.").sample(figures.compactions);
  out.gauge("agentgpu_away_clients", "Clients that live, and have not attached since the daemon started.")
      .sample(figures.away_clients);
}

void add_disk(Exposition& out, const std::string& state_dir) {
  out.gauge("agentgpu_journal_free_bytes", "Room on the state folder's disk.");
  if (struct statvfs disk{}; ::statvfs(state_dir.c_str(), &disk) == 0)
    out.sample(disk.f_bavail * disk.f_frsize);
}

// Calls `add(value, labels)` for the names that were seen at `now_ns`.
template <typename Value>
void each_present(const SeriesTable<Value>& table, int64_t now_ns, const char* label, const auto& add) {
  for (const auto& [name, series] : table.all()) {
    if (series.seen_ns == now_ns) add(series.value, Labels{{"space", name.first}, {label, name.second}});
  }
}

class ProgramSeries {
 public:
  void add(Exposition& out, const Snapshot& now) {
    table_.zero();
    for (const Snapshot::Version& version : now.versions) {
      Sum& sum = table_.at({version.space, version.program}, now.taken_ns);
      sum = {sum.running + version.running, sum.finals + version.finals, sum.orphans + version.orphans};
    }
    table_.expire(now.taken_ns);
    const auto each = [&](uint64_t Sum::*figure) {
      each_present(table_, now.taken_ns, "program",
                   [&](const Sum& sum, const Labels& labels) { out.sample(sum.*figure, labels); });
    };
    out.gauge("agentgpu_program_versions", "Loaded versions of programs.").sample(now.versions.size());
    out.gauge("agentgpu_program_versions_max", "The most that can be loaded.").sample(limits::kVersions);
    out.gauge("agentgpu_program_running_sessions", "Sessions that are not final, of all versions.");
    each(&Sum::running);
    out.gauge("agentgpu_program_final_sessions", "Final sessions that are still readable.");
    each(&Sum::finals);
    out.gauge("agentgpu_program_orphans", "Sessions that need an owner, and have none.");
    each(&Sum::orphans);
  }

 private:
  struct Sum {
    uint64_t running, finals, orphans;
  };
  SeriesTable<Sum> table_;
};

class QueueSeries {
 public:
  void add(Exposition& out, const Snapshot& now) {
    table_.zero();
    for (const Snapshot::Queue& queue : now.queues) {
      Sum& sum = table_.at({queue.space, queue.name}, now.taken_ns);
      sum = {sum.waiting + queue.waiting, sum.held + queue.held, sum.workers + queue.workers,
             sum.capacity + queue.capacity};
    }
    table_.expire(now.taken_ns);
    const auto each = [&](uint64_t Sum::*figure) {
      each_present(table_, now.taken_ns, "queue",
                   [&](const Sum& sum, const Labels& labels) { out.sample(sum.*figure, labels); });
    };
    out.gauge("agentgpu_queue_waiting", "Copies of calls that no worker holds.");
    each(&Sum::waiting);
    out.gauge("agentgpu_queue_held", "Copies of calls that workers hold.");
    each(&Sum::held);
    out.gauge("agentgpu_queue_workers", "Clients that serve the queue.");
    each(&Sum::workers);
    out.gauge("agentgpu_queue_capacity", "Copies that its workers can hold.");
    each(&Sum::capacity);
    out.counter("agentgpu_handed_out_total", "Copies of calls sent to workers.")
        .sample(now.totals[shm::kHandedOut]);
    out.counter("agentgpu_handed_out_again_total", "Those of them that a departed worker had held.")
        .sample(now.totals[shm::kHandedOutAgain]);
  }

 private:
  struct Sum {
    uint64_t waiting, held, workers, capacity;
  };
  SeriesTable<Sum> table_;
};

class AmountSeries {
 public:
  void add(Exposition& out, const Snapshot& now) {
    table_.zero();
    for (const Snapshot::Amount& amount : now.amounts) {
      // Bytes that aren't UTF-8, from a client that writes its own rings, would spoil every scrape.
      const std::string key = boost::locale::conv::utf_to_utf<char>(amount.key);
      const shm::AmountName name(key);
      Sum& sum = table_.at({amount.space, std::string(name.text)}, now.taken_ns);
      sum = {sum.spent + name.in_units(amount.spent), sum.held + name.in_units(amount.held),
             sum.waiting + static_cast<double>(amount.waiting)};
    }
    table_.expire(now.taken_ns);
    const auto each = [&](double Sum::*figure) {
      each_present(table_, now.taken_ns, "amount", [&](const Sum& sum, const Labels& labels) {
        // Tokens and money don't add up.
        if (labels.front().value != "(other)" || figure == &Sum::waiting) out.sample(sum.*figure, labels);
      });
    };
    out.gauge("agentgpu_amount_spent", "What a budget has spent in its period, or a rate's tokens so far.");
    each(&Sum::spent);
    out.gauge("agentgpu_amount_held", "What calls under way hold of it.");
    each(&Sum::held);
    out.gauge("agentgpu_amount_waiting", "Claims that need it, and wait.");
    each(&Sum::waiting);
    out.gauge("agentgpu_claims", "Claims on all amounts.")
        .sample(now.totals[shm::kWaitingClaims], {{"phase", "waiting"}})
        .sample(now.totals[shm::kHoldingClaims], {{"phase", "holding"}});
  }

 private:
  struct Sum {
    double spent, held, waiting;
  };
  SeriesTable<Sum> table_;
};

// Routes share labels, and go with their programs. A sum of their counters could fall, so this adds up
// what each has gained.
class RouteSeries {
 public:
  void add(Exposition& out, const Snapshot& now) {
    std::map<uint32_t, Snapshot::Route> seen;
    for (const Snapshot::Route& route : now.routes) {
      const shm::RouteCounters before = earlier_counters(route);
      Sum& sum = table_.at({"", route.first_place}, now.taken_ns);
      sum.cohorts += route.counters.cohorts - before.cohorts;
      sum.steps += route.counters.steps - before.steps;
      seen.emplace(route.number, route);
    }
    seen_ = std::move(seen);
    table_.expire(now.taken_ns);
    out.counter("agentgpu_route_cohorts_total", "Groups of steps that ran the route's rules together.");
    for (const auto& [name, series] : table_.all())
      out.sample(series.value.cohorts, {{"route", name.second}});
    out.counter("agentgpu_route_steps_total", "Steps in those cohorts.");
    for (const auto& [name, series] : table_.all()) out.sample(series.value.steps, {{"route", name.second}});
  }

 private:
  struct Sum {
    uint64_t cohorts, steps;
  };

  [[nodiscard]] shm::RouteCounters earlier_counters(const Snapshot::Route& route) const {
    const auto found = seen_.find(route.number);
    if (found == seen_.end() || found->second.first_place != route.first_place) return {};
    const shm::RouteCounters& before = found->second.counters;
    const bool is_new = route.counters.cohorts < before.cohorts || route.counters.steps < before.steps;
    return is_new ? shm::RouteCounters{} : before;
  }

  std::map<uint32_t, Snapshot::Route> seen_;
  SeriesTable<Sum> table_;
};

}  // namespace

// What one scrape leaves for the next.
struct MetricsCollector::Memory {
  std::mutex mutex;
  std::chrono::steady_clock::time_point next_scrape;
  double start_time_s = 0;
  ProgramSeries programs;
  QueueSeries queues;
  AmountSeries amounts;
  RouteSeries routes;
};

MetricsCollector::MetricsCollector(const shm::StatusPage& page)
    : page_(page), memory_(std::make_unique<Memory>()) {
  const std::chrono::duration<double> wall = std::chrono::system_clock::now().time_since_epoch();
  memory_->start_time_s = wall.count() - seconds(shm::monotonic_ns() - page.started_ns);
}

MetricsCollector::~MetricsCollector() = default;

std::vector<prometheus::MetricFamily> MetricsCollector::Collect() const {
  const std::scoped_lock lock(memory_->mutex);
  std::this_thread::sleep_until(memory_->next_scrape);
  memory_->next_scrape = std::chrono::steady_clock::now() + kScrapePause;

  const Snapshot now = shm::take_snapshot(page_);
  Exposition out;
  add_process(out, memory_->start_time_s);
  add_info(out, now);
  if (now.cluster) add_cluster(out, *now.cluster);
  if (!runs_engine(now)) return std::move(out).finish();
  add_engine(out, now);
  add_steps(out, now);
  add_sessions(out, now);
  add_clients(out, now);
  add_ledger(out, now);
  if (now.journal) add_journal(out, *now.journal);
  if (now.journal && !now.cluster) add_disk(out, now.journal->state_dir);
  memory_->programs.add(out, now);
  memory_->queues.add(out, now);
  memory_->amounts.add(out, now);
  memory_->routes.add(out, now);
  return std::move(out).finish();
}

}  // namespace agentgpu::daemon
