// What the oracle lacks: namespaces, workers, owners that don't read, and timers that pass in a downtime.
//
// A job fans out to a queue, adds up the answers, rests for a while and ends.
#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "client/key.hpp"
#include "tests/core/host.hpp"

namespace agentgpu::test {
namespace {

constexpr int kActions = 100;
constexpr int64_t kRestMs = 40;
constexpr size_t kKeys = 6;
constexpr uint64_t kLiveBytesMax = 6 << 10;  // Two programs, 12 sessions, 8 clients and their last news.

constexpr std::string_view kJob = R"(
name = "job"
start = "working"
vars = {{ job = 0, copies = 0, sum = 0, due = 0 }}
events = {{ done = ["value"] }}

[states.working]
call = "work"
queue = "pool"
count = "copies"
args = {{ job = "job", factor = {0} }}
rules = [
  {{ on = "done", when = "pending > 0", set = {{ sum = "sum + event.value" }} }},
  {{ on = "done", set = {{ sum = "sum + event.value", due = "age + {1}" }}, goto = "resting" }},
]

[states.resting]
timeout = {1}
rules = [{{ on = "timeout", goto = "over" }}]

[states.over]
final = true
args = {{ sum = "sum", due = "due", ended = "age" }}
)";

struct Copy {
  bool is_taken = false;  // By a worker that is still there, or that answered it.
  bool was_abandoned = false;
};

struct Job {
  int64_t factor;
  std::string key;
  int64_t opened_ms;
  std::vector<Copy> copies;
  bool has_ended = false;
  bool is_closed = false;
};

// Each of its inputs must be answered once.
struct Actor {
  Peer* peer = nullptr;
  std::map<uint32_t, std::function<void(const Decision&)>> awaited = {};
};

struct Worker : Actor {
  uint32_t capacity = 0;
  std::vector<std::pair<Decision, Job*>> held = {};
};

// Names keep their numbers through restarts, so they are looked up once.
struct Names {
  Name job, copies, factor, done, value, pool, sum, due, ended;
};

struct Tenant {
  std::string space;
  int64_t factor;
  Names names = {};
  Actor owner = {};
  std::list<Worker> workers = {};
  std::array<Job*, kKeys> jobs = {};
};

bool has(const Decision& decision, uint16_t flag) { return (decision.flags & flag) != 0; }

class QueueWorkload {
 public:
  QueueWorkload(uint64_t seed, Tally& tally)
      : rng_(seed), tally_(tally), host_(seed, {.sessions_max = 64, .first_run = 1}, tally) {
    for (Tenant& tenant : tenants_) set_up(tenant);
  }

  void play() {
    const int stall_at = rng_.percent(25) ? kActions / 2 : kActions;
    for (int action = 0; action < kActions; ++action) {
      if (action == stall_at) stall(tenants_[0]);
      act(tenants_.at(rng_.below(tenants_.size())));
      if (rng_.percent(70)) host_.run();
      if (action < stall_at && action % 20 == 19) host_.check_disk_use(kLiveBytesMax);
    }
    for (Tenant& tenant : tenants_) finish(tenant);
  }

 private:
  void set_up(Tenant& tenant) {
    host_.load(tenant.space, fmt::format(kJob, tenant.factor, kRestMs));
    tenant.owner.peer = &host_.connect(tenant.space, [this, &tenant](const Decision& decision) {
      has(decision, AGENTGPU_NOTICE) ? hear_notice(tenant, decision) : hear_answer(tenant.owner, decision);
    });
    host_.run();
    const auto name = [&](const char* text) { return tenant.owner.peer->channel->find_name(text); };
    tenant.names = {name("job"),  name("copies"), name("factor"), name("done"), name("value"),
                    name("pool"), name("sum"),    name("due"),    name("ended")};
    tenant.owner.peer->may_stay_away = true;
  }

  void act(Tenant& tenant) {
    const size_t key = rng_.below(kKeys);
    const int64_t choice = rng_.between(0, 99);
    if (choice < 30) return tend(tenant, key);
    if (choice < 40 && tenant.workers.size() < 3) return hire(tenant);
    if (choice < 47 && !tenant.workers.empty()) return dismiss(tenant);
    if (choice < 57) return wait(rng_.between(1, kRestMs));
    if (choice < 62) return lie_down(rng_.between(1, 2 * kRestMs));
    for (Worker& worker : tenant.workers) answer_some(tenant, worker, rng_.below(4));
  }

  void wait(int64_t span_ms) {
    host_.run();
    for (const int64_t until_ms = host_.now_ms() + span_ms; host_.now_ms() < until_ms;)
      host_.advance(until_ms);
  }

  void lie_down(int64_t span_ms) {
    host_.run();
    for (int64_t ms = 1; ms < span_ms; ++ms) down_ms_.insert(host_.now_ms() + ms);
    host_.crash(span_ms);
    host_.run();
  }

  uint32_t send(Actor& actor, Input input, std::function<void(const Decision&)> check) {
    input.tag = ++last_tag_;
    actor.awaited[input.tag] = std::move(check);
    require(actor.peer->channel->submit({&input, 1}) == 1, "an input does not fit");
    return input.tag;
  }

  static void hear_answer(Actor& actor, const Decision& decision) {
    const auto check = actor.awaited.extract(decision.tag);
    require(!check.empty(), "input {} is answered again, or to another client", decision.tag);
    check.mapped()(decision);
  }

  static void applied(const Decision& decision) {
    require(decision.status == AGENTGPU_APPLIED, "input {} has status {}", decision.tag, decision.status);
  }

  // Opens a job under a key that is free, or closes the one that has it.
  void tend(Tenant& tenant, size_t key) {
    Job*& job = tenant.jobs.at(key);
    if (!tenant.owner.peer->is_reading) return;
    if (job == nullptr) return open_job(tenant, key, 1 + rng_.below(5));
    if (!job->has_ended && rng_.percent(85)) return;
    job->is_closed = true;
    send(tenant.owner, close(client::hash_key(std::exchange(job, nullptr)->key)), applied);
  }

  void open_job(Tenant& tenant, size_t key, size_t copies) {
    const std::array<Value, 2> vars{{{tenant.names.job, static_cast<int64_t>(jobs_.size())},
                                     {tenant.names.copies, static_cast<int64_t>(copies)}}};
    const std::string text(1 + key * (limits::kKeyBytes - 1) / (kKeys - 1), 'k');
    Job& job = jobs_.emplace_back(Job{tenant.factor, text, host_.now_ms(), std::vector<Copy>(copies)});
    Input input = open(client::hash_key(text), tenant.names.job, vars);
    input.key = text.data();
    input.key_bytes = static_cast<uint32_t>(text.size());
    input.flags = AGENTGPU_KEEP;
    tenant.jobs.at(key) = jobs_by_tag_[send(tenant.owner, input, applied)] = &job;
  }

  void hear_notice(const Tenant& tenant, const Decision& notice) {
    Job& job = *jobs_by_tag_.at(notice.tag);
    require(job.factor == tenant.factor, "an owner hears of another namespace");
    require(!job.has_ended, "job {} has news after its end", notice.tag);
    if (!has(notice, AGENTGPU_FINAL)) return;
    job.has_ended = true;

    const int64_t sum = value_of(notice, tenant.names.sum).value();
    require(sum == tenant.factor * ((1 << 2 * job.copies.size()) - 1) / 3, "job {} has sum {}", notice.tag,
            sum);
    const int64_t due_ms = job.opened_ms + value_of(notice, tenant.names.due).value();
    const int64_t ended_ms = job.opened_ms + value_of(notice, tenant.names.ended).value();
    int64_t first_chance_ms = due_ms;
    while (down_ms_.contains(first_chance_ms)) ++first_chance_ms;
    require(ended_ms == first_chance_ms, "a timer fired at {} ms, not {}", ended_ms, first_chance_ms);
    tally_.late_timers += ended_ms > due_ms;
  }

  void hire(Tenant& tenant) {
    Worker& worker = tenant.workers.emplace_back();
    worker.capacity = static_cast<uint32_t>(1 + rng_.below(4));
    worker.peer = &host_.connect(tenant.space, [this, &tenant, &worker](const Decision& decision) {
      has(decision, AGENTGPU_WORK) ? take_work(tenant, worker, decision) : hear_answer(worker, decision);
    });
    worker.peer->may_stay_away = true;
    send(worker, serve(tenant.names.pool, worker.capacity), applied);
  }

  // It first reads all that it was handed, so that the model knows what it abandons.
  void dismiss(Tenant& tenant) {
    Worker& worker = tenant.workers.front();
    worker.peer->may_stay_away = false;
    host_.run();
    for (const auto& [work, job] : worker.held) job->copies.at(work.index) = {.was_abandoned = true};
    if (rng_.percent(30)) host_.crash();
    host_.disconnect(*worker.peer);
    tenant.workers.pop_front();
  }

  void take_work(const Tenant& tenant, Worker& worker, const Decision& work) {
    const int64_t number = value_of(work, tenant.names.job).value();
    Job& job = jobs_.at(number);
    Copy& copy = job.copies.at(work.index);
    require(job.factor == tenant.factor && value_of(work, tenant.names.factor) == tenant.factor,
            "a worker has job {} of another namespace", number);
    require(key_of(work) == job.key, "job {} has lost its key", number);
    require(!copy.is_taken, "copy {} of job {} is handed out twice", work.index, number);
    require(has(work, AGENTGPU_REDELIVERED) == copy.was_abandoned, "copy {} of job {} should {}be marked",
            work.index, number, copy.was_abandoned ? "" : "not ");
    require(worker.held.size() < worker.capacity, "a worker has more than its capacity");
    copy.is_taken = true;
    worker.held.emplace_back(work, &job);
    tally_.redeliveries += copy.was_abandoned;
  }

  // Each copy has two bits of the sum, so an answer that counted twice would show.
  void answer_some(const Tenant& tenant, Worker& worker, size_t count) {
    rng_.shuffle(worker.held);
    for (; count > 0 && !worker.held.empty(); --count, worker.held.pop_back()) {
      const auto& [work, job] = worker.held.back();
      const Value value{tenant.names.value, tenant.factor << 2 * work.index};
      send(worker, answer(work, tenant.names.done, {&value, 1}), [job = job](const Decision& decision) {
        if (!job->is_closed) applied(decision);
      });
    }
  }

  // Fills the owner's ring with refusals, so that its notices have to be owed.
  void stall(Tenant& tenant) {
    Peer& peer = *tenant.owner.peer;
    peer.may_stay_away = false;
    host_.run();
    peer.is_reading = false;
    while (!peer.channel->has_untaken_inputs()) {
      for (uint32_t i = 0; i < limits::kInputSlots / 2; ++i) {
        send(tenant.owner, resume(client::hash_key("absent")), [](const Decision& decision) {
          require(decision.reason == AGENTGPU_REASON_NO_SESSION, "an absent session is found");
        });
      }
      host_.run();
    }
    ++tally_.full_rings;
  }

  void finish(Tenant& tenant) {
    if (tenant.workers.empty()) hire(tenant);
    for (Worker& worker : tenant.workers) worker.peer->may_stay_away = false;
    tenant.owner.peer->may_stay_away = false;
    const auto is_busy = [](const Worker& worker) { return !worker.held.empty(); };
    for (host_.run(); std::ranges::any_of(tenant.workers, is_busy); host_.run())
      for (Worker& worker : tenant.workers) answer_some(tenant, worker, worker.capacity);
    wait(kRestMs);
    host_.crash();
    tenant.owner.peer->is_reading = true;
    host_.run();

    for (const Job* job : tenant.jobs) require(job == nullptr || job->has_ended, "a job never ends");
    require(tenant.owner.awaited.empty(), "an owner's input is never answered");
    check_workers_are_free(tenant);
  }

  void check_workers_are_free(Tenant& tenant) {
    if (tenant.jobs[0] != nullptr) tend(tenant, 0);
    open_job(tenant, 0, 12);
    host_.run();
    for (const Worker& worker : tenant.workers) {
      require(worker.awaited.empty(), "a worker's input is never answered");
      require(worker.held.size() == worker.capacity, "a worker with room for {} gets {}", worker.capacity,
              worker.held.size());
    }
  }

  oracle::Rng rng_;
  Tally& tally_;
  std::array<Tenant, 2> tenants_{{{"left", 1}, {"right", 1000}}};
  std::deque<Job> jobs_;
  std::map<uint32_t, Job*> jobs_by_tag_;
  std::set<int64_t> down_ms_;  // When no runtime was there to fire a timer.
  uint32_t last_tag_ = 0;
  Host host_;
};

}  // namespace

void simulate_queues(uint64_t seed, Tally& tally) { QueueWorkload(seed, tally).play(); }

}  // namespace agentgpu::test
