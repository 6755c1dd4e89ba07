// `agentgpuctl demo`: agent sessions through a private daemon, with every decision checked.
#include <fmt/format.h>

#include <boost/interprocess/anonymous_shared_memory.hpp>
#include <boost/interprocess/mapped_region.hpp>
#include <list>
#include <memory>
#include <span>

#include "ctl/commands.hpp"
#include "ctl/demo/client.hpp"
#include "ctl/harness/daemon.hpp"
#include "ctl/monitor/status_page.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/programs/source.hpp"

namespace agentgpu::ctl {
namespace demo {
namespace {

using namespace std::chrono_literals;

constexpr std::array<std::pair<std::string_view, double>, 4> kPercentiles{
    {{"p50", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"p999", 0.999}}};

// A process that drives its share of the sessions, and leaves its report in shared memory.
class ClientProcess {
 public:
  explicit ClientProcess(const std::function<Tally()>& drive) : process_([&] { return run(drive); }) {}

  // Throws if it failed.
  bool has_ended() {
    if (!process_.has_ended()) return false;
    if (process_.succeeded()) return true;
    const std::string error = text_of(report_->error);
    throw std::runtime_error(error.empty() ? "a client " + process_.ending() : error);
  }

  [[nodiscard]] const Tally& tally() const { return report_->tally; }

 private:
  struct Report {
    Tally tally;
    std::array<char, 2048> error{};
  };

  int run(const std::function<Tally()>& drive) {
    try {
      report_->tally = drive();
      return kDone;
    } catch (const std::exception& error) {
      std::string_view(error.what()).copy(report_->error.data(), report_->error.size());
      return kFailed;
    }
  }

  boost::interprocess::mapped_region memory_ = boost::interprocess::anonymous_shared_memory(sizeof(Report));
  Report* report_ = std::construct_at(static_cast<Report*>(memory_.get_address()));
  harness::Child process_;
};

struct Results {
  [[nodiscard]] uint64_t events() const { return tally.latency_ns.count() + tally.timers; }
  [[nodiscard]] double seconds() const { return static_cast<double>(tally.ended_ns - tally.began_ns) / 1e9; }
  [[nodiscard]] uint64_t events_per_second() const {
    return static_cast<uint64_t>(static_cast<double>(events()) / seconds());
  }

  std::string engine;
  std::string engine_reason;
  size_t scenarios = 0;
  Tally tally;
};

Tally run_clients(const DemoOptions& options, const std::vector<Script>& scripts,
                  harness::PrivateDaemon& daemon, const harness::HeldSignals& signals) {
  const auto first_of = [&](uint64_t client) {
    return static_cast<uint32_t>(client * options.sessions / options.clients);
  };
  std::list<ClientProcess> clients;
  for (uint32_t i = 0; i < options.clients; ++i) {
    clients.emplace_back(
        [&] { return drive_sessions(daemon.socket(), scripts, first_of(i), first_of(i + 1)); });
  }
  Tally total;
  while (!clients.empty()) {
    signals.sleep(1s);
    daemon.check_alive();
    clients.remove_if([&](ClientProcess& client) {
      if (!client.has_ended()) return false;
      total.merge(client.tally());
      return true;
    });
  }
  return total;
}

Results measure(const DemoOptions& options) {
  const std::string program = read_program(options.program);
  const std::vector<Scenario> scenarios =
      options.trace.empty() ? seeded_scenarios(options.seed, options.sessions)
                            : recorded_scenarios(options.trace, options.seed, options.sessions);
  const harness::HeldSignals signals;
  harness::PrivateDaemon daemon(
      {"--engine", options.engine, "--max-sessions", std::to_string(options.sessions)}, signals);
  load(options.program, program, daemon.socket());
  const std::vector<Script> scripts = write_scripts(scenarios, daemon.socket());

  const auto page = map_status_page(daemon.socket());
  Results results{text_of(page->engine), text_of(page->engine_reason), scenarios.size(),
                  run_clients(options, scripts, daemon, signals)};
  daemon.stop();
  return results;
}

void print_json(const DemoOptions& options, const Results& results) {
  Json latency = Json::object();
  for (const auto& [name, share] : kPercentiles)
    latency.set(name, results.tally.latency_ns.percentile(share));
  Json endings = Json::object();
  for (size_t i = 0; i < kEndings.size(); ++i) endings.set(kEndings[i], results.tally.endings[i]);

  Json object = Json::object();
  object.set("engine", results.engine).set("engine_reason", results.engine_reason);
  if (!options.trace.empty()) object.set("trace", options.trace);
  object.set("seed", options.seed).set("scripts", results.scenarios).set("sessions", options.sessions);
  object.set("clients", options.clients).set("window", kWindow);
  object.set("events", results.events()).set("timers", results.tally.timers);
  if (!options.is_untimed) {
    object.set("seconds", results.seconds());
    object.set("events_per_second", results.events_per_second()).set("latency_under_load_ns", latency);
  }
  object.set("endings", endings).print();
}

void print_text(const DemoOptions& options, const Results& results) {
  const auto row = [](std::string_view label, std::string_view value) {
    fmt::print("{:<9} {}\n", label, printable(value));
  };
  const auto latency_us = [&](double share) {
    return static_cast<double>(results.tally.latency_ns.percentile(share)) / 1e3;
  };
  const std::string source = options.trace.empty() ? fmt::format("seed {}", options.seed) : options.trace;

  row("engine", fmt::format("{} ({})", results.engine, results.engine_reason));
  row("sessions", fmt::format("{} of tool_loop, following {} scripts from {}", grouped(options.sessions),
                              grouped(results.scenarios), source));
  row("clients", fmt::format("{} processes, each with up to {} events in flight", options.clients, kWindow));
  row("checked", fmt::format("{} decisions, {} of them from timers; all as expected",
                             grouped(results.events()), grouped(results.tally.timers)));
  if (!options.is_untimed) {
    row("rate", fmt::format("{} events a second, over {:.2f} s", grouped(results.events_per_second()),
                            results.seconds()));
    row("latency",
        fmt::format("p50 {:.0f} us, p90 {:.0f} us, p99 {:.0f} us under this load, queueing included",
                    latency_us(0.5), latency_us(0.9), latency_us(0.99)));
  }
  std::string_view label = "endings";
  for (size_t i = 0; i < kEndings.size(); ++i) {
    if (results.tally.endings[i] == 0) continue;
    row(std::exchange(label, ""),
        fmt::format("{:<17} {:>10}", kEndings[i], grouped(results.tally.endings[i])));
  }
}

}  // namespace
}  // namespace demo

int run_demo(const Options& options, const DemoOptions& demo) {
  (options.json ? demo::print_json : demo::print_text)(demo, demo::measure(demo));
  return kDone;
}

}  // namespace agentgpu::ctl
