// Other users, and a client that writes rubbish into its memory.
#include <doctest/doctest.h>
#include <fmt/core.h>
#include <grp.h>
#include <pwd.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include <random>
#include <thread>

#include "client/channel.hpp"
#include "tests/daemon/support/agents.hpp"
#include "tests/daemon/support/payloads.hpp"
#include "tests/device/programs.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;
using doctest::test_suite;

// They need no accounts.
constexpr uid_t kFirst = 60'001;
constexpr uid_t kSecond = 60'002;
constexpr uid_t kThird = 60'003;

bool become(uid_t user, gid_t group) {
  return ::setgroups(0, nullptr) == 0 && ::setgid(group) == 0 && ::setuid(user) == 0 &&
         ::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0;  // A change of user clears it.
}

void as(uid_t user, const std::function<void()>& body) {
  CAPTURE(user);
  const pid_t child = spawn([&] {
    REQUIRE(become(user, user));
    body();
    return 0;
  });
  CHECK(wait_for(child) == 0);
}

// A durable daemon of root's that everyone can reach.
struct Host {
  explicit Host(std::vector<std::string> flags = {}) : daemon(dir, {.flags = open_up(std::move(flags))}) {
    ::chmod(dir.folder().c_str(), 0755);
  }

  static std::vector<std::string> open_up(std::vector<std::string> flags) {
    flags.emplace_back("--socket-mode=666");
    return flags;
  }

  DaemonDir dir{need_root()};
  Daemon daemon;

 private:
  static Mode need_root() {
    if (::geteuid() != 0 || wait_for(spawn([] { return become(kFirst, kFirst) ? 0 : 1; })) != 0) {
      skip("only root can be other users");
    }
    return Mode::kDurable;
  }
};

std::string keys_in_sight(const DaemonDir& dir) {
  std::string keys;
  for (const Listed& listed : list(Which::kAll, dir.socket())) keys += listed.key;
  std::ranges::sort(keys);
  return keys;
}

// Until one is refused. Returns how many went in.
int open_all_there_is_room_for(const DaemonDir& dir, int reason) {
  Client client = connect_with(dir, kCounter);
  for (int count = 0;; ++count) {
    const Decision decision =
        ask(client, open(fmt::format("{} {}", ::getpid(), count), client.name("counter")));
    if (decision.status == AGENTGPU_APPLIED) continue;
    CHECK(decision.reason == reason);
    return count;
  }
}

void check_over_quota(const std::function<void()>& request) {
  try {
    request();
    FAIL("it was not refused");
  } catch (const Error& error) {
    CHECK(error.code() == AGENTGPU_ERROR_FULL);
    CHECK_MESSAGE(mentions(error.what(), "quota"), error.what());
  }
}

TEST_CASE("each user has its own keys, programs and names, also after a restart" * test_suite("users")) {
  Host host;
  const DaemonDir& dir = host.dir;
  Counter own(dir, "a");
  own.step();
  load("jobs.toml", kJobs, dir.socket());
  for (const uid_t user : {kFirst, kSecond}) {
    as(user, [&] {
      CHECK(agentgpu_find_name(Client(dir.socket()).get(), "counter") == 0);
      CHECK(load("errand.toml", errand(user == kFirst ? 1 : 2), dir.socket()).version == 1);
      Client client(dir.socket());
      for (const char* key : {"a", user == kFirst ? "b" : "c"}) {
        CHECK(ask(client, open(key, client.name("errand"))).status == AGENTGPU_APPLIED);
      }
    });
  }
  host.daemon.restart();
  for (const uid_t user : {kSecond, kFirst}) {
    as(user, [&] {
      CHECK(keys_in_sight(dir) == (user == kFirst ? "ab" : "ac"));
      Client client(dir.socket());
      CHECK(ask(client, event(session_of("a"), client.name("finish"))).values[0] == (user == kFirst ? 1 : 2));
      const RawClient raw(dir);
      CHECK_FALSE(mentions({reinterpret_cast<const char*>(raw.catalog.get()), sizeof *raw.catalog}, "pool"));
    });
  }
  CHECK(keys_in_sight(dir) == "a");
  own.step();
}

TEST_CASE("the users of a shared namespace see each other's sessions, and nobody else does" *
          test_suite("users")) {
  const passwd* named = ::getpwnam("nobody");  // NOLINT(concurrency-mt-unsafe): one thread.
  REQUIRE(named != nullptr);
  const uid_t nobody = named->pw_uid;
  Host host({fmt::format("--share=team={},nobody", kFirst), fmt::format("--share=staff=0,{}", kSecond)});
  const DaemonDir& dir = host.dir;
  as(kFirst, [&] { Counter(dir, "t").step(); });
  as(kSecond, [&] { Counter(dir, "s").step(); });
  for (int life = 0; life < 2; ++life) {
    as(nobody, [&] { CHECK(keys_in_sight(dir) == "t"); });
    as(kThird, [&] { CHECK(keys_in_sight(dir).empty()); });
    CHECK(keys_in_sight(dir) == "s");
    host.daemon.restart();
  }
  as(nobody, [&] {
    Client client(dir.socket());
    CHECK(ask(client, resume(session_of("t"))).values[0] == 1);
  });
}

TEST_CASE("a namespace that is named like a user is not that user's" * test_suite("users")) {
  const Host host({fmt::format("--share=0={}", kFirst), fmt::format("--share=root={}", kSecond)});
  const Counter own(host.dir, "a");
  for (const uid_t user : {kFirst, kSecond}) as(user, [&] { CHECK(keys_in_sight(host.dir).empty()); });
}

TEST_CASE("by default another user gets a quarter of the table, and the daemon's own the rest" *
          test_suite("users")) {
  Host host({"--max-sessions=40"});
  as(kFirst, [&] { CHECK(open_all_there_is_room_for(host.dir, AGENTGPU_REASON_OVER_QUOTA) == 10); });
  host.daemon.restart();
  as(kFirst, [&] { CHECK(open_all_there_is_room_for(host.dir, AGENTGPU_REASON_OVER_QUOTA) == 0); });
  CHECK(open_all_there_is_room_for(host.dir, AGENTGPU_REASON_TABLE_FULL) == 30);
}

TEST_CASE("quotas that are given hold for each user apart, the daemon's own too" * test_suite("users")) {
  const Host host({"--quota-sessions=5", "--quota-clients=3", "--quota-programs=2"});
  const DaemonDir& dir = host.dir;
  for (const uid_t user : {kFirst, kSecond, uid_t{0}}) {
    as(user, [&] {
      CHECK(open_all_there_is_room_for(dir, AGENTGPU_REASON_OVER_QUOTA) == 5);
      load("errand.toml", errand(1), dir.socket());
      check_over_quota([&] { load("errand.toml", errand(2), dir.socket()); });
      // That first client has left, but the daemon may still have to hear of it.
      std::vector<Client> clients;
      REQUIRE(eventually([&] {
        try {
          clients.emplace_back(dir.socket());
        } catch (const Error&) {
          return false;
        }
        return clients.size() == 3;
      }));
      check_over_quota([&] { const Client one_more(dir.socket()); });
      clients.pop_back();
      CHECK(eventually([&] { return dir.answers(); }));
    });
  }
}

TEST_CASE("each namespace has its own payloads, and its quota refuses no other's" * test_suite("users")) {
  Host host({"--quota-store-mb=1", fmt::format("--share=team={},{}", kSecond, kThird)});
  const DaemonDir& dir = host.dir;
  const std::string most(700'000, 'x');
  for (const uid_t user : {uid_t{0}, kFirst, kSecond}) {
    as(user, [&] {
      Store store(dir.socket());
      CHECK_FALSE(get(store, "k"));
      store.carry_out(std::array{store_request(AGENTGPU_FORGET, "k")});
      CHECK(put(store, "k", std::to_string(user)));
      CHECK(put(store, "first", most));
      CHECK_FALSE(put(store, "second", most));
    });
  }
  host.daemon.restart();
  for (const uid_t user : {uid_t{0}, kFirst, kThird}) {
    as(user, [&] {
      Store store(dir.socket());
      CHECK(get(store, "k") == std::to_string(user == kThird ? kSecond : user));
      CHECK_FALSE(put(store, "second", most));
    });
  }
}

TEST_CASE("another user gets no backup, can't read the state folder, and can't return as someone's client" *
          test_suite("users")) {
  Host host;
  const DaemonDir& dir = host.dir;
  const auto ask_for_backup = [&] {
    return client::Connection(dir.socket()).ask(shm::MessageKind::kBackup, shm::MessageKind::kFiles);
  };
  RawClient away(dir);
  away.attach();
  host.daemon.restart();
  as(kFirst, [&] {
    CHECK_THROWS_WITH(ask_for_backup(), doctest::Contains("only the daemon's user or root"));
    CHECK(::access(dir.state_dir().c_str(), X_OK) < 0);
    CHECK_THROWS_AS(RawClient(dir, away.id).attach(), Error);
    const shm::StoreBody writer{away.id, 1};
    CHECK_THROWS_WITH(client::Connection(dir.socket())
                          .ask(shm::MessageKind::kStore, shm::MessageKind::kDone, shm::as_body(writer)),
                      doctest::Contains("no record of this client"));
  });
  CHECK_FALSE(ask_for_backup().descriptors.empty());
  CHECK_NOTHROW(RawClient(dir, away.id).attach());
}

TEST_CASE("by default only the daemon's user and group can connect" * test_suite("users")) {
  Host host;
  host.daemon.launch.flags.clear();
  host.daemon.restart();
  as(kFirst, [&] { CHECK_THROWS_WITH(Client{host.dir.socket()}, doctest::Contains("Permission denied")); });
  const gid_t group = ::getegid();
  CHECK(wait_for(spawn([&] { return become(kFirst, group) && host.dir.answers() ? 0 : 1; })) == 0);
}

// One connection's worth of mischief. Each level adds to the one before: a client lasts the longer, and
// gets the deeper, the lower its level.
class Scribbler {
 public:
  enum Level { kRecords, kDaemonsWords, kOwnIndexes, kEverything, kLevels };

  Scribbler(RawClient& raw, std::mt19937_64& random)
      : raw_(raw),
        segment_(raw.segments[random() % raw.segments.size()]),
        random_(random),
        tail_(segment_.inputs.tail) {
    write_examples();
  }

  void scribble(Level level) {
    const uint32_t decided = shown(segment_.decisions.tail);
    // Whatever it has written there, the daemon's next store puts it right.
    if (decided - read_ <= limits::kDecisionSlots) read_ = decided;
    set(segment_.decisions.head, read_);
    publish_damaged_records();
    shm::ring_bell(raw_.connection.fd());
    for (int i = 0; i < 200; ++i) damage(segment_.inputs.at(tail_ - below(100)));  // While they are read.
    if (level >= kDaemonsWords) {
      scatter(&segment_.decisions.at(read_), sizeof(shm::DecisionSlot));
      for (uint32_t* word : {&segment_.parked, &segment_.closure, &segment_.sleeps, &segment_.inputs.head})
        nudge(*word);
      set(segment_.decisions.tail, below(4) == 0 ? read_ - 1 - below(100) : decided);
    }
    if (level >= kOwnIndexes) {
      for (uint32_t* word : {&segment_.inputs.tail, &segment_.decisions.head, &segment_.decisions.tail})
        nudge(*word);
    }
    if (level == kEverything && below(10) == 0) scatter(&segment_, sizeof segment_);
  }

 private:
  static void set(uint32_t& word, uint32_t value) { shm::store(word, value, std::memory_order_release); }
  uint32_t below(uint64_t end) { return static_cast<uint32_t>(random_() % end); }

  void write_examples() {
    client::Channel channel({examples_.get(), 1}, *raw_.catalog);
    const auto name = [&](const char* text) { return channel.find_name(text); };
    const std::array fields{Value{name("value"), INT64_MAX}};
    const std::array vars{Value{name("copies"), 7}, Value{name("limit_ms"), 5}};
    for (bool fits = true; fits;
         fits = channel.submit_query({.is_watch = below(4) == 0, .prefix = "1x", .cursor = below(3)})) {
      const std::string key = fmt::format("{:x<{}}", below(10), 1 + below(4) * 60);
      const Session session = session_of(key);
      Input done = event(session, name("done"), fields);
      done.call = 1;
      done.index = below(8);
      channel.submit(std::array{open(key, name("jobs"), vars), serve(name("pool"), below(50)), done,
                                event(session, name("again")), resume(session), inspect(session),
                                below(2) == 0 ? close(session) : done});
    }
  }

  void publish_damaged_records() {
    const uint32_t first = below(limits::kInputSlots);
    for (uint32_t i = 0; i < 60; ++i, ++tail_) {
      segment_.inputs.at(tail_) = examples_->inputs.at(first + i);
      if (below(8) == 0) damage(segment_.inputs.at(tail_));
    }
    set(segment_.inputs.tail, tail_);
  }

  // Mostly small numbers in a slot's header, since those come closest to passing.
  void damage(shm::InputSlot& slot) {
    const uint32_t byte = below(below(2) == 0 ? 8 : sizeof slot);
    reinterpret_cast<uint8_t*>(&slot)[byte] = static_cast<uint8_t>(below(below(2) == 0 ? 10 : 256));
  }

  void nudge(uint32_t& word) {
    const std::array<uint32_t, 4> reaches{3, 100, limits::kDecisionSlots, 1U << 31};
    const uint64_t reach = reaches.at(below(reaches.size()));
    if (below(4) == 0) set(word, shown(word) + below(2 * reach) - static_cast<uint32_t>(reach));
  }

  void scatter(void* memory, size_t bytes) {
    std::ranges::generate(std::span(static_cast<uint64_t*>(memory), bytes / 8), std::ref(random_));
  }

  RawClient& raw_;
  shm::Segment& segment_;
  std::mt19937_64& random_;
  shm::Private<shm::Segment> examples_;
  uint32_t tail_;
  uint32_t read_ = shown(segment_.decisions.head);
};

// After a restart it comes back as the client that it was, if it may.
[[noreturn]] void scribble_for_ever(const DaemonDir& dir, uint64_t seed) {
  std::mt19937_64 random(seed);
  shm::Descriptor lock;
  for (uint64_t id = 0, life = 0;; ++life) {
    try {
      RawClient raw(dir, std::exchange(id, 0));
      if (life % 5 == 4) Scribbler(raw, random).scribble(Scribbler::kOwnIndexes);
      raw.attach();
      if (raw.lock.get() >= 0) lock = std::move(raw.lock);
      Scribbler scribbler(raw, random);
      for (int burst = 0; burst < 40 && id == 0; ++burst) {
        scribbler.scribble(static_cast<Scribbler::Level>(life % Scribbler::kLevels));
        std::this_thread::sleep_for(200us);
        if (!raw.connection.drain()) id = raw.id;
      }
      while (id != 0 && !dir.answers()) std::this_thread::sleep_for(1ms);
    } catch (const Error&) {
      std::this_thread::sleep_for(1ms);
    }
  }
}

TEST_CASE("a client that scribbles over all of its memory harms nobody else, nor the journal" *
          test_suite("scribbles")) {
  in_both_modes([](const DaemonDir& dir) {
    const uint64_t seed = std::random_device{}();
    CAPTURE(seed);
    Daemon daemon(dir, {.flags = {"--max-sessions=5000"}, .slack_kb = 256});
    load("jobs.toml", kJobs, dir.socket());
    CheckedClient checked(dir, "bystander");
    Child scribbler([&](const Child::Pause& pause) {
      pause();
      scribble_for_ever(dir, seed);
    });
    scribbler.release();
    for (int spell = 0; spell < scaled(8, 4); ++spell) {
      const auto refusals = [&] { return shown(dir.status()->counters.totals[AGENTGPU_REFUSED]); };
      REQUIRE(eventually([&, goal = refusals() + 4000] {
        checked.exchange();
        return refusals() >= goal;
      }));
      checked.top_up();
      if (dir.is_durable()) daemon.restart();
      checked.settle();
    }
    REQUIRE_FALSE(scribbler.has_ended());
    scribbler.kill();
    CheckedClient::audit(checked.client, "bystander", checked.decided);
    CHECK(list(Which::kAll, dir.socket()).size() > CheckedClient::kSessions);
    CHECK(eventually([&] { return dir.clients() == 1 && dir.client_locks() == (dir.is_durable() ? 1 : 0); }));
  });
}

}  // namespace
}  // namespace agentgpu::test
