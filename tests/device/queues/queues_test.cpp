#include <map>
#include <random>
#include <set>
#include <tuple>

#include "tests/device/rig.hpp"

namespace agentgpu::test {
namespace {

using Copy = std::tuple<uint64_t, uint32_t, uint32_t>;  // Run, call and index.

Copy copy_of(const Decision& job) { return {job.run, job.call, job.index}; }

// Also checks that none came twice.
std::set<Copy> copies_of(const std::vector<Heard>& jobs) {
  std::set<Copy> copies;
  for (const Heard& job : jobs) REQUIRE(copies.insert(copy_of(job)).second);
  return copies;
}

size_t count_redelivered(const std::vector<Heard>& jobs) {
  return std::ranges::count_if(jobs, [](const Heard& job) { return job.has(AGENTGPU_REDELIVERED); });
}

class Pool : public Rig {
 public:
  explicit Pool(TeamKind team) : Rig(team) { load(kJobs); }

  Channel& hire(uint32_t capacity) {
    Channel& worker = connect();
    serve(worker, "pool", capacity);
    run();
    return worker;
  }

  void post(uint64_t id, int64_t copies, int64_t limit_ms = INT64_MAX) {
    open(owner, id, "jobs", {{"copies", copies}, {"limit_ms", limit_ms}});
    drain(owner);
  }

  Heard only_job(Channel& worker) {
    const std::vector<Heard> jobs = jobs_of(worker);
    REQUIRE(jobs.size() == 1);
    return jobs[0];
  }

  Channel& owner = connect();
};

TEST_CASE("a worker gets the call with its key and args, and the owner sees it go elsewhere") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    Channel& worker = pool.hire(1);
    constexpr int64_t kWide = int64_t{1} << 50;
    Rig::open_key(pool.owner, "order 7", "jobs", {{"sum", kWide}});
    const Heard opened = pool.only(pool.owner);
    CHECK(opened.flags == (AGENTGPU_CALL | AGENTGPU_ELSEWHERE));

    const Heard job = pool.only_job(worker);
    CHECK(job.flags == (AGENTGPU_NOTICE | AGENTGPU_WORK | AGENTGPU_CALL | AGENTGPU_OPEN_INDEXES));
    CHECK(copy_of(job) == Copy{opened.run, 1, 0});
    CHECK(job.key_text == "order 7");
    CHECK(job.effect == worker.find_name("work"));
    CHECK(job.values[0] == kWide);

    Rig::finish_job(worker, job, 5);
    CHECK(pool.only(worker).flags == (AGENTGPU_CALL | AGENTGPU_ELSEWHERE));
    const Heard report = pool.only(pool.owner);
    CHECK(report.flags == (AGENTGPU_NOTICE | AGENTGPU_CALL));
    CHECK(report.values[0] == kWide + 5);
  });
}

TEST_CASE("calls wait for the first worker, which holds no more than its capacity") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    for (uint64_t id = 0; id < 10; ++id) pool.post(id, 1);
    pool.pass(60'000);
    Channel& worker = pool.hire(3);
    std::vector<Heard> jobs = pool.jobs_of(worker);
    for (size_t done = 0; done < 10; ++done) {
      REQUIRE(jobs.size() == std::min<size_t>(done + 3, 10));
      Rig::finish_job(worker, jobs[done]);
      for (const Heard& job : pool.jobs_of(worker)) jobs.push_back(job);
    }
    CHECK(copies_of(jobs).size() == 10);
    CHECK(count_redelivered(jobs) == 0);
  });
}

TEST_CASE("a worker can raise its capacity, lower it, and stop taking calls") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    pool.post(1, 20);
    Channel& worker = pool.hire(2);
    const std::vector<Heard> first = pool.jobs_of(worker);
    REQUIRE(first.size() == 2);
    Rig::serve(worker, "pool", 5);
    const std::vector<Heard> more = pool.jobs_of(worker);
    REQUIRE(more.size() == 3);

    Rig::serve(worker, "pool", 3);
    pool.run();
    for (const Heard& job : first) Rig::finish_job(worker, job);
    CHECK(pool.jobs_of(worker).empty());
    Rig::serve(worker, "pool", 0);
    pool.run();
    for (const Heard& job : more) Rig::finish_job(worker, job);
    CHECK(pool.jobs_of(worker).empty());
    CHECK(pool.jobs_of(pool.hire(limits::kCapacity)).size() == 15);
  });
}

TEST_CASE("a fan-out of 256 is spread evenly over the workers that have room, and joins once") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    const std::array workers{&pool.hire(256), &pool.hire(4), &pool.hire(256), &pool.hire(256)};
    pool.post(1, 256);
    std::vector<Heard> all;
    for (Channel* worker : workers) {
      const std::vector<Heard> jobs = pool.jobs_of(*worker);
      CHECK(jobs.size() == (worker == workers[1] ? 4 : 84));
      for (const Heard& job : jobs) Rig::finish_job(*worker, job, job.index);
      all.insert(all.end(), jobs.begin(), jobs.end());
    }
    CHECK(copies_of(all).size() == 256);
    std::vector<Heard> reports = pool.drain(pool.owner);
    std::erase_if(reports, [&](const Heard& one) { return state_of(pool.owner, one) != "resting"; });
    REQUIRE(reports.size() == 1);
    CHECK(reports[0].values[0] == 255 * 256 / 2);
    CHECK(pool.total(shm::kHandedOut) == 256);
  });
}

TEST_CASE("calls that come one at a time go round the workers") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    const std::array workers{&pool.hire(100), &pool.hire(100), &pool.hire(100)};
    for (uint64_t id = 0; id < 12; ++id) pool.post(id, 1);
    for (Channel* worker : workers) CHECK(pool.jobs_of(*worker).size() == 4);
  });
}

TEST_CASE("what a departed worker held goes to another, marked, and nothing else is marked") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    Channel& leaver = pool.hire(5);
    Channel& stayer = pool.hire(5);
    pool.post(1, 100);
    pool.post(2, 100);
    std::vector<Heard> held = pool.jobs_of(leaver);
    Rig::finish_job(leaver, held.back());
    held.back() = pool.only_job(leaver);
    const std::set<Copy> lost = copies_of(held);
    const std::set<Copy> kept = copies_of(pool.jobs_of(stayer));
    pool.disconnect(leaver);

    const std::vector<Heard> jobs = pool.jobs_of(pool.hire(1000));
    CHECK(copies_of(jobs).size() == 200 - 1 - 5);
    for (const Heard& job : jobs) {
      REQUIRE(job.has(AGENTGPU_REDELIVERED) == lost.contains(copy_of(job)));
      REQUIRE_FALSE(kept.contains(copy_of(job)));
    }
    CHECK(count_redelivered(jobs) == 5);
    CHECK(pool.total(shm::kHandedOutAgain) == 5);
  });
}

TEST_CASE("a copy outlives one worker after another, and the session's next call starts unmarked") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    pool.post(1, 1);
    for (int i = 0; i < 4; ++i) {
      Channel& worker = pool.hire(1);
      const Heard job = pool.only_job(worker);
      CHECK(job.call == 1);
      CHECK(job.has(AGENTGPU_REDELIVERED) == (i > 0));
      pool.disconnect(worker);
    }
    Rig::send(pool.owner, 1, "again");
    pool.drain(pool.owner);
    const Heard job = pool.only_job(pool.hire(5));
    CHECK(job.call == 2);
    CHECK_FALSE(job.has(AGENTGPU_REDELIVERED));
  });
}

TEST_CASE("a live worker that takes 600 s over a call with a timeout of 900 s is the only one to get it") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    Channel& slow = pool.hire(2);
    pool.post(1, 1, 900'000);
    const Heard job = pool.only_job(slow);
    Channel& idle = pool.hire(2);
    for (int minute = 0; minute < 10; ++minute) pool.pass(60'000);
    Rig::finish_job(slow, job);
    CHECK(pool.only(slow).status == AGENTGPU_APPLIED);
    pool.pass(900'000);
    CHECK(state_of(pool.owner, pool.only(pool.owner)) == "resting");
    CHECK(pool.jobs_of(idle).empty());
    CHECK(pool.total(shm::kHandedOut) == 1);
  });
}

TEST_CASE("when a call is given up, its worker's place stays taken until the stale answer comes") {
  enum class End { kTimeout, kClose, kCloseAndOpen, kNextCall };
  for (const End end : {End::kTimeout, End::kClose, End::kCloseAndOpen, End::kNextCall}) {
    CAPTURE(static_cast<int>(end));
    on_every_team([&](TeamKind team) {
      Pool pool(team);
      Channel& worker = pool.hire(1);
      pool.post(1, 1, 100);
      const Heard given_up = pool.only_job(worker);
      if (end == End::kTimeout) pool.pass(100);
      if (end == End::kClose || end == End::kCloseAndOpen) pool.ask(pool.owner, close({1, 0}));
      if (end == End::kNextCall) {
        Rig::send(pool.owner, 1, "again");
      } else {
        pool.post(end == End::kCloseAndOpen ? 1 : 2, 1);
      }
      CHECK(pool.drain(worker).empty());

      Rig::finish_job(worker, given_up);
      std::vector<Heard> heard = pool.drain(worker);
      REQUIRE(heard.size() == 2);
      // The work may be another shard's.
      if (pool.shards() > 1 && heard[0].has(AGENTGPU_WORK)) std::swap(heard[0], heard[1]);
      CHECK(heard[0].status == (end == End::kClose ? AGENTGPU_REFUSED : AGENTGPU_STALE));
      CHECK(heard[1].has(AGENTGPU_WORK));
      CHECK(copy_of(heard[1]) != copy_of(given_up));
    });
  }
}

TEST_CASE("a worker's place stays taken while another gets the same call of the key's next run") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    Channel& busy = pool.hire(1);
    pool.post(1, 1);
    const Heard given_up = pool.only_job(busy);
    pool.ask(pool.owner, close({1, 0}));
    Channel& other = pool.hire(1);
    pool.post(1, 1);
    const Heard current = pool.only_job(other);
    pool.post(2, 1);
    CHECK(pool.drain(busy).empty());

    Rig::finish_job(busy, given_up);
    CHECK(pool.drain(busy).size() == 2);
    pool.disconnect(other);
    CHECK(copy_of(pool.only_job(pool.hire(1))) == copy_of(current));
  });
}

TEST_CASE("copies that were given up or answered while they waited are never handed out") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    Channel& leaver = pool.hire(2);
    pool.post(1, 3, 100);
    REQUIRE(pool.jobs_of(leaver).size() == 2);
    pool.post(2, 3);
    Rig::open(pool.owner, 3, "jobs", {{"copies", 3}});
    Heard call = pool.only(pool.owner);
    call.index = 1;
    Rig::finish_job(pool.owner, call);
    Rig::submit(pool.owner, close({2, 0}));
    pool.run();
    pool.pass(100);
    pool.disconnect(leaver);
    CHECK(copies_of(pool.jobs_of(pool.hire(100))) == std::set<Copy>{{call.run, 1, 0}, {call.run, 1, 2}});
  });
}

TEST_CASE(
    "an answer that is ignored or refused frees the place, and the copy waits for its worker to leave") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    Channel& worker = pool.hire(2);
    pool.post(1, 4);
    const std::vector<Heard> botched = pool.jobs_of(worker);
    REQUIRE(botched.size() == 2);
    Rig::finish_job(worker, botched[0], -1);
    Rig::submit(worker, answer(botched[1], 0), "poke");  // An event of another program.
    std::multiset<uint8_t> statuses;
    for (const Heard& one : pool.drain(worker)) {
      statuses.insert(one.status);
      if (one.has(AGENTGPU_WORK)) Rig::finish_job(worker, one);
    }
    CHECK(statuses ==
          std::multiset<uint8_t>{AGENTGPU_APPLIED, AGENTGPU_APPLIED, AGENTGPU_IGNORED, AGENTGPU_REFUSED});
    CHECK(pool.jobs_of(worker).empty());
    Channel& heir = pool.hire(10);
    CHECK(pool.jobs_of(heir).empty());

    pool.disconnect(worker);
    const std::vector<Heard> jobs = pool.jobs_of(heir);
    CHECK(copies_of(jobs) == copies_of(botched));
    CHECK(count_redelivered(jobs) == 2);
  });
}

TEST_CASE("only a worker's own answer frees its place, and only once") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    Channel& worker = pool.hire(1);
    pool.post(1, 5);
    const Heard job = pool.only_job(worker);
    Rig::finish_job(pool.owner, job);
    CHECK(pool.drain(worker).empty());
    for (int i = 0; i < 3; ++i) Rig::finish_job(worker, job);
    const std::vector<Heard> heard = pool.drain(worker);
    CHECK(heard.size() == 4);
    CHECK(std::ranges::count(heard, AGENTGPU_DUPLICATE, &Heard::status) == 3);
  });
}

TEST_CASE("a worker whose ring is full holds nobody up, and no copy is lost or doubled") {
  on_every_team([](TeamKind team) {
    constexpr size_t kCopies = 12 * 256;  // At five slots each, they would fill the ring nearly twice.
    Pool pool(team);
    Channel& stalled = pool.hire(limits::kCapacity);
    for (char letter = 'a'; letter < 'a' + 12; ++letter) {
      Rig::open_key(pool.owner, std::string(200, letter), "jobs", {{"copies", 256}});
    }
    CHECK(pool.drain(pool.owner).size() == 12);
    std::vector<Heard> jobs = pool.jobs_of(pool.hire(1000));
    CHECK(jobs.size() == 1000);
    for (const Heard& job : pool.jobs_of(stalled)) jobs.push_back(job);
    CHECK(copies_of(jobs).size() == kCopies);
    CHECK(count_redelivered(jobs) == 0);
    for (const Heard& job : jobs) REQUIRE(client::hash_key(job.key_text).low == job.session.low);
  });
}

TEST_CASE("leases that nothing waits on give way when a call needs one") {
  on_every_team([](TeamKind team) {
    Rig rig(team, {.sessions_max = 100});  // So 4,096 leases.
    rig.load(kJobs);
    Channel& owner = rig.connect();
    Channel& sloppy = rig.connect();
    Rig::serve(sloppy, "pool", 5000);
    for (uint64_t id = 0; id < 16; ++id) Rig::open(owner, id, "jobs", {{"copies", 256}});
    const std::vector<Heard> jobs = rig.jobs_of(sloppy);
    REQUIRE(jobs.size() == 4096);
    // An answer that is ignored frees a place, and leaves the lease.
    for (const Heard& job : jobs) {
      if (job.session.low == 7) Rig::finish_job(sloppy, job, -1);
    }
    REQUIRE(rig.drain(sloppy).size() == 256);
    Rig::open(owner, 16, "jobs", {{"copies", 256}});
    CHECK(rig.jobs_of(sloppy).empty());
    Rig::submit(owner, close(Session{7, 0}));
    CHECK(rig.jobs_of(sloppy).size() == 256);
  });
}

TEST_CASE("a worker is refused a queue that no program names, and a second queue") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    pool.load("name = 'other'\nstart = 's'\nstates.s = { call = 'work', queue = 'side' }");
    Channel& worker = pool.connect();
    CHECK(pool.ask(worker, serve(0, 1), "").reason == AGENTGPU_REASON_UNKNOWN_QUEUE);
    CHECK(pool.ask(worker, serve(0, 1), "work").reason == AGENTGPU_REASON_UNKNOWN_QUEUE);
    CHECK(pool.ask(worker, serve(0, 1), "pool").status == AGENTGPU_APPLIED);
    const Heard refusal = pool.ask(worker, serve(0, 9), "side");
    CHECK(refusal.status == AGENTGPU_REFUSED);
    CHECK(refusal.reason == AGENTGPU_REASON_OTHER_QUEUE);

    Rig::open(pool.owner, 1, "other");
    pool.post(2, 3);
    CHECK(pool.only_job(worker).session.low == 2);
    Channel& side = pool.connect();
    Rig::serve(side, "side", 9);
    CHECK(pool.only_job(side).session.low == 1);
  });
}

// Checks every copy that its workers get against what they hold and held.
class ShardThreads {
 public:
  explicit ShardThreads(Pool& pool) : pool_(pool) {}

  void replace(size_t i, uint32_t capacity) {
    Worker& worker = workers_.at(i);
    if (worker.channel != nullptr) {
      hear(worker);
      for (const auto& [copy, job] : worker.held) lost_.insert(copy);
      pool_.disconnect(*worker.channel);
    }
    worker = {&pool_.hire(capacity), capacity, {}};
  }

  void work(size_t i, size_t count) {
    Worker& worker = workers_.at(i);
    hear(worker);
    for (; count > 0 && !worker.held.empty(); --count, ++answered) {
      Rig::finish_job(*worker.channel, worker.held.extract(worker.held.begin()).mapped());
    }
  }

  size_t answered = 0;

 private:
  struct Worker {
    Channel* channel = nullptr;
    uint32_t capacity = 0;
    std::map<Copy, Heard> held;
  };

  void hear(Worker& worker) {
    for (const Heard& job : pool_.jobs_of(*worker.channel)) {
      const bool is_new = seen_.insert(copy_of(job)).second;
      REQUIRE(job.has(AGENTGPU_REDELIVERED) != is_new);
      REQUIRE((is_new || lost_.erase(copy_of(job)) == 1));
      worker.held[copy_of(job)] = job;
    }
    REQUIRE(worker.held.size() <= worker.capacity);
  }

  Pool& pool_;
  std::array<Worker, 4> workers_;
  std::set<Copy> seen_;
  std::set<Copy> lost_;
};

TEST_CASE("while workers come and go at random, every copy is answered exactly once") {
  on_every_team([](TeamKind team) {
    Pool pool(team);
    ShardThreads crew(pool);
    std::mt19937 random(1);
    const auto capacity = [&] { return static_cast<uint32_t>(1 + random() % 60); };
    for (size_t i = 0; i < 4; ++i) crew.replace(i, capacity());
    size_t copies = 0;
    for (uint64_t turn = 0; turn < 30 || crew.answered < copies; ++turn) {
      REQUIRE(turn < 2000);
      if (turn < 30) {
        const auto count = static_cast<int64_t>(1 + random() % (turn % 3 == 0 ? 256 : 5));
        pool.post(turn, count);
        copies += count;
      }
      if (random() % 4 == 0) crew.replace(random() % 4, capacity());
      crew.work(random() % 4, random() % 60);
    }
    pool.drain(pool.owner);
    for (uint64_t id = 0; id < 30; ++id) copies -= pool.ask(pool.owner, resume({id, 0})).values[0];
    CHECK(copies == 0);
    CHECK(pool.total(shm::kHandedOutAgain) > 0);
  });
}

}  // namespace
}  // namespace agentgpu::test
