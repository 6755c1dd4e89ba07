// `agentgpuctl status`: from the status page alone, so it answers while the daemon is stuck.
#include <fmt/format.h>

#include <algorithm>

#include "ctl/commands.hpp"
#include "ctl/monitor/facts.hpp"
#include "ctl/monitor/status_page.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/styled_table.hpp"
#include "ctl/output/text.hpp"
#include "ctl/output/units.hpp"
#include "shm/duration.hpp"
#include "shm/protocol.hpp"
#include "shm/snapshot.hpp"

namespace agentgpu::ctl {
namespace monitor::status {
namespace {

using shm::Snapshot;

constexpr size_t kRowsMax = 20;  // Of each table for people; --json has them all.

double mean_size(const Snapshot::Route& route) {
  return static_cast<double>(route.counters.steps) / static_cast<double>(route.counters.cohorts);
}

std::vector<Snapshot::Route> busiest_first(std::vector<Snapshot::Route> routes) {
  std::ranges::sort(routes, {}, [](const Snapshot::Route& route) {
    return std::pair(-static_cast<int64_t>(route.counters.steps), route.number);
  });
  return routes;
}

uint64_t sessions_max_of(const Snapshot::Namespace& space, const Snapshot& now) {
  return std::min<uint64_t>(space.sessions_max, now.sessions_max);
}

void add_engine(Json& object, const Snapshot& now) {
  object.set("engine", now.engine).set("engine_reason", now.engine_reason).set("shards", now.shards);
  object.set("pid", now.pid).set("uptime_ms", (now.taken_ns - now.started_ns) / 1'000'000);
  object.set("socket_loop", now.socket_loop)
      .set("parked", now.is_parked)
      .set("kernel_launches", now.launches);
  object.set("heartbeat_age_ms", heartbeat_age_ms(now));
  if (const auto warning = stale_warning(now)) object.set("warning", *warning);
  object.set("draining", now.is_draining).set("reload_failed", now.has_failed_reload);
}

void add_durability(Json& object, const Snapshot& now) {
  object.set("durable", now.journal.has_value());
  if (!now.journal) return;
  const shm::StatusPage::Journal& figures = now.journal->figures;
  Json journal = Json::object();
  journal.set("io", now.journal->io).set("bytes", figures.bytes);
  journal.set("commits", figures.commits).set("compactions", figures.compactions);
  journal.set("unsynced_bytes", figures.unsynced_bytes).set("lag_ns", now.journal->lag_ns);
  journal.set("commit_ns", percentiles_json(now.journal->commit_time));
  if (!now.cluster) object.set("state_dir", now.journal->state_dir);
  object.set("journal", journal);
  object.set("away_clients", figures.away_clients);
  if (!now.recovered_from.empty()) object.set("recovered_from", now.recovered_from);
}

void add_policy(Json& object, const Snapshot& now) {
  object.set("policy", now.policy.name());
  if (!now.policy.has_deadline()) return;
  object.set("min_batch", now.policy.min_batch).set("max_batch", now.policy.max_batch);
  object.set("deadline_ns", now.policy.deadline_ns);
  if (!now.ledger) return;
  Json events = Json::object();
  for (size_t i = 0; i < shm::kFateNames.size(); ++i) events.set(shm::kFateNames[i], now.ledger->at(i));
  object.set("margin_ns", now.ledger->at(shm::kMarginNs)).set("events", events);
}

void add_tables(Json& object, const Snapshot& now) {
  Json spaces = Json::array();
  for (const Snapshot::Namespace& space : now.spaces) {
    Json row = Json::object();
    row.set("namespace", space.name).set("sessions", space.sessions);
    spaces.push(row.set("sessions_max", sessions_max_of(space, now)));
  }
  Json rings = Json::array();
  for (const Snapshot::Client& client : fullest_rings_first(now.clients)) {
    Json row = Json::object();
    row.set("pid", client.pid).set("input_slots", client.input_slots);
    rings.push(row.set("decision_slots", client.decision_slots));
  }
  Json counters = Json::object();
  for (size_t i = 0; i < shm::kCounterNames.size(); ++i) counters.set(shm::kCounterNames[i], now.totals[i]);
  Json routes = Json::array();
  for (const Snapshot::Route& route : busiest_first(now.routes)) {
    Json row = Json::object();
    row.set("route", route.label).set("cohorts", route.counters.cohorts).set("steps", route.counters.steps);
    routes.push(row.set("mean", mean_size(route)).set("largest", route.counters.largest));
  }
  object.set("namespaces", spaces).set("queues", rings).set("counters", counters).set("routes", routes);
  object.set("programs", programs_json(now));
}

void print_json(const Snapshot& now) {
  Json object = Json::object();
  if (now.cluster) object.set("cluster", cluster_json(*now.cluster));
  if (!now.has_figures()) return object.set("pid", now.pid).set("warning", stale_warning(now)).print();
  add_engine(object, now);
  object.set("sessions", now.totals[shm::kSessions]).set("sessions_max", now.sessions_max);
  object.set("program_versions", now.versions.size()).set("clients", now.clients.size());
  object.set("timers", timers_json(now)).set("latency_ns", percentiles_json(now.latency));
  add_durability(object, now);
  add_policy(object, now);
  add_tables(object, now);
  object.print();
}

std::string percentiles(const shm::Histogram& durations) {
  if (durations.count() == 0) return "no samples";
  const auto at = [&](double fraction) { return brief_time(*durations.quantile_ns(fraction)); };
  return fmt::format("p50 {}, p99 {}, max {}, of {} since the start", at(0.5), at(0.99), at(1),
                     counted(durations.count(), "sample"));
}

void print_cluster(const Snapshot::Cluster& cluster) {
  const auto row = [](std::string_view label, std::string_view text) {
    print_row(label, printable(text, Escape::kAllInvisible));
  };
  if (cluster.has_leader && !cluster.problem.empty()) row("WARNING", cluster.problem);
  if (cluster.has_asynchronous_standby) row("WARNING", kAsynchronousStandby);
  if (cluster.lost_commits_ms != 0) row("WARNING", lost_commits_phrase(cluster.lost_commits_ms));
  row("cluster", cluster.url);
  row("leader", fmt::format("{}{}, term {}", cluster.leader.empty() ? "none" : cluster.leader,
                            cluster.is_leader ? " (this machine)" : "", cluster.term));
  row("machines",
      fmt::format("{}, of which {} may lead", grouped(cluster.machines), grouped(cluster.candidates)));
}

void print_engine(const Snapshot& now) {
  if (now.is_draining) print_row("DRAINING", "new sessions are refused; `drain --cancel` ends that");
  if (now.has_failed_reload) print_row("RELOAD FAILED", "what ran before still runs; the log has the cause");
  print_row("engine",
            fmt::format("{} ({})", now.engine, printable(now.engine_reason, Escape::kAllInvisible)));
  print_row("shards", grouped(now.shards));
  print_row("daemon",
            fmt::format("pid {}, {} {}, socket loop on {}", now.pid, now.cluster ? "leader up" : "up",
                        brief_age(now.taken_ns - now.started_ns), now.socket_loop));
  print_row("heartbeat",
            fmt::format("{} ms ago, {}", heartbeat_age_ms(now), now.is_parked ? "parked" : "polling"));
  print_row("kernel launches", grouped(now.launches));
}

void print_load(const Snapshot& now) {
  print_row("sessions", grouped(now.totals[shm::kSessions]) + " of " + grouped(now.sessions_max));
  print_row("timers", fmt::format("{} running, lag {}", grouped(now.totals[shm::kTimers]),
                                  brief_time(static_cast<int64_t>(now.totals[shm::kTimerLagNs]))));
  print_row("latency", percentiles(now.latency));
  print_row("program versions", grouped(now.versions.size()));
  print_row("clients", grouped(now.clients.size()));
}

void print_durability(const Snapshot& now) {
  if (!now.journal) return print_row("state folder", "none: sessions end with the daemon");
  const shm::StatusPage::Journal& figures = now.journal->figures;
  print_row("away clients", grouped(figures.away_clients));
  if (!now.cluster) print_row("state folder", printable(now.journal->state_dir, Escape::kAllInvisible));
  print_row("journal", fmt::format("{} bytes, {} commits ({}), {} compactions", grouped(figures.bytes),
                                   grouped(figures.commits), now.journal->io, grouped(figures.compactions)));
  print_row("journal lag", fmt::format("{}, {} bytes not on disk", brief_time(now.journal->lag_ns),
                                       grouped(figures.unsynced_bytes)));
  print_row("commit time", percentiles(now.journal->commit_time));
  if (!now.recovered_from.empty())
    print_row("recovered from", printable(now.recovered_from, Escape::kAllInvisible));
}

void print_policy(const Snapshot& now) {
  const shm::Policy& policy = now.policy;
  if (!policy.has_deadline()) return print_row("policy", policy.name());
  print_row("policy",
            fmt::format("{}: cohorts of {} to {}, within {}", policy.name(), grouped(policy.min_batch),
                        grouped(policy.max_batch), shm::format_duration(policy.deadline_ns)));
  if (!now.ledger) return;
  print_row("margin", shm::format_duration(static_cast<int64_t>(now.ledger->at(shm::kMarginNs))));
  const uint64_t admitted = now.ledger->at(shm::kAdmitted);
  fmt::print("\n");
  print_row("events admitted", grouped(admitted));
  for (size_t i = shm::kInCohort; i < shm::kFateNames.size() && admitted > 0; ++i) {
    const double percent = 100 * static_cast<double>(now.ledger->at(i)) / static_cast<double>(admitted);
    print_row(fmt::format("  {}", shm::kFateNames[i]),
              fmt::format("{} ({:.2f}%)", grouped(now.ledger->at(i)), percent));
  }
}

void print_first_rows(const Grid& grid) {
  if (grid.rows.empty()) return;
  fmt::print("\n");
  print_lines(grid.lines(kRowsMax));
  if (grid.rows.size() > kRowsMax) fmt::print("and {} more; --json lists all\n", grid.rows.size() - kRowsMax);
}

void print_tables(const Snapshot& now) {
  Grid spaces{{{"NAMESPACE", Grid::kName}, {"SESSIONS", Grid::kNumber}, {"QUOTA", Grid::kNumber}}};
  for (const Snapshot::Namespace& space : now.spaces)
    spaces.rows.push_back({space.name, grouped(space.sessions), grouped(sessions_max_of(space, now))});
  print_first_rows(spaces);

  Grid programs{{{"PROGRAM", Grid::kName},
                 {"NAMESPACE", Grid::kName},
                 {"VERSION", Grid::kNumber},
                 {"ROUTES", Grid::kName}}};
  for (const Snapshot::Version& version : now.versions) {
    programs.rows.push_back({version.program, version.space, std::to_string(version.number),
                             version.is_compiled ? "compiled" : "interpreted"});
  }
  print_first_rows(programs);

  Grid rings{{{"CLIENT PID", Grid::kNumber}, {"INPUTS", Grid::kNumber}, {"DECISIONS", Grid::kNumber}}};
  for (const Snapshot::Client& client : fullest_rings_first(now.clients))
    rings.rows.push_back(
        {std::to_string(client.pid), grouped(client.input_slots), grouped(client.decision_slots)});
  print_first_rows(rings);

  Grid routes{{{"COHORTS", Grid::kNumber},
               {"MEAN SIZE", Grid::kNumber},
               {"LARGEST", Grid::kNumber},
               {"ROUTE", Grid::kName}}};
  for (const Snapshot::Route& route : busiest_first(now.routes)) {
    routes.rows.push_back({grouped(route.counters.cohorts), fmt::format("{:.1f}", mean_size(route)),
                           grouped(route.counters.largest), route.label});
  }
  print_first_rows(routes);
}

void print_text(const Snapshot& now) {
  if (const auto warning = stale_warning(now))
    print_row("WARNING", printable(*warning, Escape::kAllInvisible));
  if (now.cluster) print_cluster(*now.cluster);
  if (!now.has_figures()) return;
  print_engine(now);
  print_load(now);
  print_durability(now);
  print_policy(now);
  fmt::print("\n");
  for (size_t i = 0; i < shm::kCounterNames.size(); ++i)
    print_row(shm::kCounterNames[i], grouped(now.totals[i]));
  print_tables(now);
}

}  // namespace
}  // namespace monitor::status

int run_status(const Options& options) {
  const shm::Snapshot now = shm::take_snapshot(*map_status_page(shm::socket_path(options.socket)));
  (options.json ? monitor::status::print_json : monitor::status::print_text)(now);
  return kDone;
}

}  // namespace agentgpu::ctl
