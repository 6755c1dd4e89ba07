#include "daemon/engine/self_test.hpp"

#include <fmt/format.h>

#include <array>
#include <map>
#include <random>
#include <thread>

#include "agentgpu/agentgpu.hpp"
#include "client/key.hpp"
#include "core/local_service.hpp"
#include "device/cpu/cpu_backend.hpp"
#include "journal/memory_disk.hpp"
#include "program/compile.hpp"
#include "program/presets.hpp"

namespace agentgpu::daemon {
namespace {

constexpr uint32_t kCrowdedSessions = 300;  // In the first shard, so that its rounds fill up.
constexpr uint32_t kSparseSessions = 8;     // In each other one.
constexpr uint32_t kFlood = 1500;           // More than a round, and several for each session.
// On both sides of each size at which the kernel takes another path.
constexpr std::array<uint32_t, 14> kBatches{1, 1, 2, 5, 17, 32, 33, 64, 65, kFlood, 1, kFlood, 3, kFlood};

constexpr std::string_view kJobProgram = R"(
name = "job"
start = "working"
vars = { sum = 0 }
events = { done = ["value"] }
states.finished = { final = true, args = { sum = "sum" } }

[states.working]
call = "work"
queue = "workers"
count = 3
rules = [{ on = "done", set = { sum = "sum + event.value" } }, { when = "pending == 0", goto = "finished" }]
)";

constexpr int64_t kAlarmMs = 20;
constexpr std::string_view kAlarmProgram = R"(
name = "alarm"
start = "waiting"
deadline = "after_ms"
vars = { after_ms = 0 }
states = { waiting = {}, rung = { final = true } }
rules = [{ on = "deadline", goto = "rung" }]
)";

// By session, since only there is the order of decisions fixed.
using Transcript = std::map<uint64_t, std::string>;

core::Options options_for(const device::Settings& daemon) {
  device::Settings settings{.sessions_max = 2 * kCrowdedSessions * daemon.shards,
                            .retention_ms = core::LocalService::kClockMsMax,
                            .tuning = daemon.tuning,
                            .shards = daemon.shards};
  // Events then wait only for the others of their moment, so both engines step them at the same time.
  if (daemon.policy.has_deadline()) settings.policy = {daemon.policy.kind, 4, 100, 0};
  return {.engine = settings, .compaction = {.slack_bytes = 0}};
}

std::vector<Session> choose_sessions(uint32_t shards) {
  std::vector<Session> sessions;
  std::vector<uint32_t> counts(shards);
  for (uint64_t number = 1; sessions.size() < kCrowdedSessions + (shards - 1) * kSparseSessions; ++number) {
    const uint32_t shard = shm::shard_of({number, 0}, shards);
    if (counts[shard]++ < (shard == 0 ? kCrowdedSessions : kSparseSessions)) sessions.push_back({number, 0});
  }
  return sessions;
}

void submit(client::Channel& channel, const Input& input) {
  if (channel.submit({&input, 1}) != 1) throw std::runtime_error("it does not take its inputs");
}

std::string describe(const Decision& decision) {
  std::string text = fmt::format("\n{} {} {} {} {} {} [{}]", decision.tag, decision.status, decision.state,
                                 decision.flags, decision.call, decision.count,
                                 fmt::join(std::span(decision.values, decision.value_count), " "));
  if (decision.inspection == nullptr) return text;
  for (const Value& var : std::span(decision.inspection->vars, decision.inspection->var_count))
    text += fmt::format(" {}", var.value);
  return text;
}

std::string describe(const client::Match& match) {
  const shm::StepFacts& step = match.step;
  return fmt::format(" {} {} {} {} {} {} {} {}", match.age_ms, match.pending, match.host_ns, match.from,
                     step.answered_call, step.index, step.name, fmt::underlying(step.cause));
}

class Workload {
 public:
  Workload(std::unique_ptr<device::Backend> backend, const EngineUse& use, journal::Disk* disk,
           Transcript& transcript)
      : service_(std::move(backend), options_for(use.settings), disk),
        sessions_(choose_sessions(use.settings.shards)),
        transcript_(transcript) {}

  void run_sessions() {
    for (const std::string_view text : {program::preset("tool_loop").value(), kJobProgram})
      service_.load(program::compile(text, "self-test"), "", text);
    open_sessions();
    client::Channel& watcher = service_.connect();
    watcher.submit_query({.is_watch = true, .session = sessions_.front()});
    service_.run();
    for (const uint32_t events : kBatches) {
      submit_events(events);
      service_.run();
      if (events == kFlood) pass_time();
      record(owner_);
      record(watcher);
    }
    run_jobs();
    list_sessions();
    service_.disconnect(watcher);
    service_.disconnect(owner_);
    service_.run();
  }

  void inspect_sessions() {
    for (const Session session : sessions_) submit(owner_, inspect(session));
    service_.run();
    record(owner_);
  }

 private:
  Name name(std::string_view text) { return owner_.find_name(text); }

  void record(client::Channel& channel, const std::function<void(const Decision&)>& visit = {}) {
    for (Decision decision{}; channel.poll({&decision, 1}) > 0;) {
      const bool is_match = decision.session.low != 0 && decision.program != 0;
      transcript_[decision.session.low] += describe(decision) + (is_match ? describe(channel.match()) : "");
      if (visit) visit(decision);
    }
  }

  void open_sessions() {
    // Timers that are due on few distinct milliseconds need few launches.
    const std::array vars{Value{name("backoff_ms"), 4}, Value{name("turns"), 3},
                          Value{name("max_tool_calls"), 6}, Value{name("wrap_up"), 1}};
    for (const Session session : sessions_) submit(owner_, open(session, name("tool_loop"), vars));
    service_.run();
  }

  // They go round the sessions and fit one slot, so that a flood fills a round. At the end of a flood, a few
  // sessions get more than a round takes of each.
  void submit_events(uint32_t count) {
    const std::array events{"reply", "reply", "result", "result", "failure", "message"};
    for (uint32_t tag = 0; tag < count; ++tag) {
      const bool is_late = tag >= kFlood - 200;
      const std::string_view text = events[random_() % events.size()];
      const std::array fields{
          Value{name("tool_calls"), static_cast<int64_t>(random_() % 4)},
          Value{name("signature"), static_cast<int64_t>(random_() % 9) << (is_late ? 50 : 0)}};
      Input input = event(sessions_[tag % (is_late ? 16 : sessions_.size())], name(text), fields);
      input.value_count = text == "reply" ? 2 : 0;
      input.tag = tag;
      input.call = static_cast<uint32_t>(random_() % 4);
      input.index = static_cast<uint32_t>(random_() % 2);
      submit(owner_, input);
    }
  }

  void pass_time() {
    for (const int64_t until_ms = service_.now_ms() + 400'000; service_.advance(until_ms);) {
    }
  }

  void run_jobs() {
    client::Channel& worker = service_.connect();
    submit(worker, serve(name("workers"), limits::kCapacity));
    for (const std::string_view key : {"a", "a key that is too long for one piece"}) {
      Input input = open(client::hash_key(key), name("job"));
      input.key = key.data();
      input.key_bytes = static_cast<uint32_t>(key.size());
      submit(owner_, input);
    }
    service_.run();
    record(worker, [&](const Decision& job) {
      if ((job.flags & AGENTGPU_WORK) == 0) return;
      const std::array value{Value{name("value"), job.key_bytes + job.index}};
      submit(worker, answer(job, name("done"), value));
    });
    service_.run();
    record(worker);
    record(owner_);
    service_.disconnect(worker);
  }

  // A page for each shard.
  void list_sessions() {
    uint64_t cursor = 0;
    for (uint32_t shard = 0; shard < service_.shards(); ++shard) {
      owner_.submit_query({.cursor = cursor});
      service_.run();
      record(owner_, [&](const Decision& last) { cursor = last.run; });
    }
  }

  core::LocalService service_;
  client::Channel& owner_ = service_.connect();
  std::vector<Session> sessions_;
  Transcript& transcript_;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): both runs need the same inputs.
};

Transcript run_workload(const MakeBackend& make_backend, const EngineUse& use) {
  const std::unique_ptr<journal::Disk> disk = use.is_durable ? journal::make_memory_disk() : nullptr;
  Transcript transcript;
  Workload(make_backend(), use, disk.get(), transcript).run_sessions();
  if (use.is_durable) Workload(make_backend(), use, disk.get(), transcript).inspect_sessions();
  return transcript;
}

class TimeLimit final : public device::RoundObserver {
 public:
  void watch(int64_t now_ns, bool /*may_have_decided*/) override {
    if (now_ns > end_ns_) throw std::runtime_error("its timer does not fire");
  }

 private:
  int64_t end_ns_ = shm::monotonic_ns() + 30'000 * device::kNsPerMs;
};

// The workload has a virtual clock, so only this tests the GPU's own.
void check_real_timer(std::unique_ptr<device::Backend> backend, const EngineUse& use) {
  shm::PerShard<shm::Segment> segments(use.settings.shards);
  core::Runtime runtime(std::move(backend), options_for(use.settings));
  const core::Space space = runtime.space("");
  runtime.load(space, program::compile(kAlarmProgram, "self-test"), kAlarmProgram);
  runtime.attach(space, 1, segments);
  client::Channel channel(segments, runtime.catalog(space));

  const std::array vars{Value{channel.find_name("after_ms"), kAlarmMs}};
  const int64_t sent_ns = shm::monotonic_ns();
  submit(channel, open(Session{1, 0}, channel.find_name("alarm"), vars));
  TimeLimit limit;
  for (Decision decision{}; decision.status != AGENTGPU_TIMER; channel.poll({&decision, 1})) {
    runtime.run(limit);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  // A GPU's timer may be coarse, so only a gross error counts.
  if (shm::monotonic_ns() - sent_ns < kAlarmMs * device::kNsPerMs / 2)
    throw std::runtime_error("its timer fires early");
}

}  // namespace

void self_test(const MakeBackend& make_backend, const EngineUse& use) {
  if (run_workload(make_backend, use) != run_workload([] { return device::make_cpu_backend(); }, use))
    throw std::runtime_error("its decisions differ from the CPU engine's");
  check_real_timer(make_backend(), use);
}

}  // namespace agentgpu::daemon
