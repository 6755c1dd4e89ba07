#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <set>

#include "device/cpu/cpu_team.hpp"
#include "tests/device/rig.hpp"

namespace agentgpu::test {
namespace {

constexpr int64_t kWide = int64_t{1} << 50;

// Goes behind the channel's back, so the channel can't submit afterwards.
void push(shm::Segment& segment, const shm::InputSlot& slot) {
  segment.inputs.at(segment.inputs.tail++) = slot;
}

void check_still_served(Rig& rig, Channel& bystander, uint64_t id) {
  Rig::open(bystander, id, "counter", {{"total", 7}});
  CHECK(rig.only(bystander).values[0] == 7);
}

TEST_CASE("each kind of malformed record is refused as such") {
  using enum shm::InputKind;
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& channel = rig.connect();
    const Name counter = channel.find_name("counter");
    const Name total = channel.find_name("total");
    const uint64_t pair = shm::pair_word({total, 1}, {total, 2});
    const std::array<shm::InputSlot, 9> records{{
        {},
        {shm::InputKind{99}, 1, 0, 0, 0, 0, {}},
        {kEvent, 0, 0, 0, 0, 0, {}},
        {kEvent, 200, 0, 0, 0, 0, {}},
        {kEvent, 2, 0, 0, 0, 0, {}},         // The rest was never published.
        {kContinuation, 1, 0, 0, 0, 0, {}},  // Of nothing.
        {kInspect, 1, 0, 0, 0, 0, {}},       // Too short to pay for its answer.
        {kOpen, 1, 0, 9, counter, 0, {1, 2, 3, total, total, total, total}},  // More values than words.
        {kOpen, 1, 0, 9, counter, 0, {1, 2, 3, pair, pair, pair, pair}},      // Even in pairs.
    }};
    for (const shm::InputSlot& record : records) {
      push(rig.segment_of(channel), record);
      const Heard decision = rig.only(channel);
      CHECK(decision.status == AGENTGPU_REFUSED);
      CHECK(decision.reason == AGENTGPU_REASON_MALFORMED);
    }
    check_still_served(rig, rig.connect(), 1);
  });
}

void fill_ring(Channel& channel, std::mt19937_64& random) {
  for (bool fits = true; fits;) {
    const uint64_t id = random() % 300;
    switch (random() % 4) {
      case 0: fits = Rig::open(channel, id, "counter", {{"total", kWide}}); break;
      case 1: fits = Rig::submit(channel, inspect({id, 0})); break;
      default: fits = Rig::send(channel, id, "add", {{"a", kWide}, {"b", kWide}, {"h", kWide}});
    }
  }
}

// Mostly small numbers in the slots' headers, since those come closest to passing.
void damage_ring(shm::Segment& segment, std::mt19937_64& random) {
  for (int i = 0; i < 3000; ++i) {
    auto* bytes = reinterpret_cast<uint8_t*>(&segment.inputs.at(static_cast<uint32_t>(random())));
    bytes[random() % (i % 2 == 0 ? 4 : 64)] = static_cast<uint8_t>(random() % (i % 3 == 0 ? 256 : 8));
  }
}

TEST_CASE("damaged records are all consumed, and never overrun the decision ring") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& channel = rig.connect();
    shm::Segment& segment = rig.segment_of(channel);
    std::mt19937_64 random(1);
    size_t refusals = 0;
    for (int lap = 0; lap < 12; ++lap) {
      fill_ring(channel, random);
      damage_ring(segment, random);
      rig.run();
      REQUIRE(segment.decisions.tail - segment.decisions.head <= limits::kDecisionSlots);
      for (const Decision& decision : rig.drain(channel))
        refusals += decision.reason == AGENTGPU_REASON_MALFORMED;
      REQUIRE(segment.inputs.head == segment.inputs.tail);
    }
    CHECK(refusals > 1000);
    check_still_served(rig, rig.connect(), 1'000'000);
  });
}

TEST_CASE("a client with a corrupt index is told why, and dropped alone") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& bad_tail = rig.connect();
    Channel& bad_head = rig.connect();
    rig.segment_of(bad_tail).inputs.tail += limits::kInputSlots + 1;
    rig.segment_of(bad_head).decisions.head = 1'000'000;
    for (int lap = 0; lap < 2; ++lap) {
      while (Rig::send(bad_head, 1, "add")) {
      }
      rig.run();
    }
    CHECK(bad_tail.closure() == shm::Closure::kBadInputTail);
    CHECK(bad_head.closure() == shm::Closure::kBadDecisionHead);
    check_still_served(rig, rig.connect(), 1);
  });
}

TEST_CASE("a client that doesn't read stalls only itself, and loses nothing") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& stalled = rig.connect();
    constexpr uint64_t kSessions = 500;
    for (uint64_t id = 0; id < kSessions; ++id) Rig::open(stalled, id, "counter");
    rig.drain(stalled);
    uint64_t sent = 0;
    for (int lap = 0; lap < 5; ++lap) {
      while (Rig::send(stalled, sent % kSessions, "add", {{"a", 1}})) ++sent;
      rig.run();
    }
    CHECK(sent <= limits::kInputSlots + limits::kDecisionSlots);
    check_still_served(rig, rig.connect(), kSessions);
    CHECK(stalled.must_ring_for_room());

    std::map<uint64_t, int64_t> totals;
    const std::vector<Heard> decisions = rig.drain(stalled);
    CHECK(decisions.size() == sent);
    for (const Decision& decision : decisions) REQUIRE(decision.values[0] == ++totals[decision.session.low]);
  });
}

TEST_CASE("a quiet client among many is heard within four rounds, while another fills them all") {
  // Keeps the flood up, and has a quiet client speak after one of the rounds.
  struct Stage final : device::RoundObserver {
    void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override {
      ++rounds;
      Decision decision;
      if (quiet->poll({&decision, 1}) > 0) heard_after = rounds;
      if (rounds == speaks_after) Rig::send(*quiet, 0, "add");
      while (loud->poll({&decision, 1}) > 0) continue;
      while (rounds < speaks_after + 5 && Rig::send(*loud, ++sent, "add")) continue;
    }
    Channel* loud = nullptr;
    Channel* quiet = nullptr;
    int speaks_after = 0;
    int rounds = 0;
    int heard_after = 0;
    uint64_t sent = 0;
  };
  for (const TeamKind team : {TeamKind::kCpu, TeamKind::kShuffled}) {
    core::Runtime runtime(make_backend(team), {.engine = {.sessions_max = 100}});
    const core::Space space = runtime.space("");
    runtime.load(space, program::compile(kCounter, "test.toml"), kCounter);
    const shm::PerShard<shm::Segment> segments(12);
    std::deque<Channel> channels;
    for (shm::Segment& segment : segments) {
      channels.emplace_back(std::span(&segment, 1), runtime.catalog(space));
      runtime.attach(space, channels.size(), {&segment, 1});
    }
    std::multiset<int> waits;
    for (int speaks_after = 3; speaks_after < 7; ++speaks_after) {
      Stage stage;
      stage.loud = &channels.front();
      stage.quiet = &channels.back();
      stage.speaks_after = speaks_after;
      runtime.run_at(0, stage);
      waits.insert(stage.heard_after - speaks_after);
    }
    CHECK(waits == std::multiset{1, 2, 3, 4});
  }
}

TEST_CASE("what was read ahead for a client that then stalls is not mistaken for another's") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    const std::array clients{&rig.connect(), &rig.connect()};
    constexpr uint64_t kSessions = 700;
    std::array<uint64_t, 2> sent{};
    const auto flood = [&](size_t who) {
      while (Rig::send(*clients.at(who), sent.at(who) % kSessions * 2 + who, "add", {{"a", 1}}))
        ++sent.at(who);
      rig.run();
    };
    for (uint64_t id = 0; id < 2 * kSessions; ++id) Rig::open(*clients.at(id % 2), id, "counter");
    for (Channel* client : clients) rig.drain(*client);
    std::map<uint64_t, int64_t> totals;
    std::array<uint64_t, 2> heard{};
    const auto hear = [&](size_t who, uint64_t most) {
      for (Decision decision{}; most-- > 0 && clients.at(who)->poll({&decision, 1}) > 0; ++heard.at(who)) {
        REQUIRE(decision.session.low % 2 == who);
        REQUIRE(decision.values[0] == ++totals[decision.session.low]);
      }
    };
    for (int lap = 0; lap < 4; ++lap) {
      flood(0);
      flood(1);
      hear(1, UINT64_MAX);
      hear(0, 50);
    }
    for (int lap = 0; lap < 3; ++lap) {
      for (const size_t who : {0, 1}) hear(who, UINT64_MAX);
      rig.run();
    }
    CHECK(heard == sent);
  });
}

TEST_CASE("a session that is closed while its next event is being looked up stays closed") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& channel = rig.connect();
    constexpr uint64_t kSessions = 300;
    for (uint64_t id = 0; id < kSessions; ++id) Rig::open(channel, id, "counter");
    rig.drain(channel);
    for (uint64_t id = 0; id < kSessions; ++id) Rig::submit(channel, close({id, 0}));
    for (uint64_t id = 0; id < kSessions; ++id) Rig::send(channel, id, "add");
    CHECK(std::ranges::count(rig.drain(channel), AGENTGPU_REASON_NO_SESSION, &Heard::reason) == kSessions);
  });
}

TEST_CASE("stalled clients with room for a short input, but not for their next, crowd nobody out") {
  for (const TeamKind team : {TeamKind::kCpu, TeamKind::kShuffled}) {
    Rig rig(team);
    const std::vector<Value> many(limits::kVars, Value{1, kWide});
    const Input long_input = open(Session{0, 0}, 0, many);
    std::vector<Channel*> stalled;
    for (int i = 0; i < 40; ++i) {
      Channel& channel = *stalled.emplace_back(&rig.connect());
      for (uint64_t unread = 0; unread < limits::kDecisionSlots - 100; ++unread) {
        if (unread % 1000 == 0) rig.run();
        Rig::send(channel, unread, "add");
      }
    }
    rig.run();
    for (Channel* channel : stalled) channel->submit({&long_input, 1});
    Channel& healthy = rig.connect();
    Rig::open(healthy, 1, "counter");
    rig.run();
    CHECK(rig.segment_of(healthy).decisions.tail == shm::kFirstPosition + 1);
    CHECK(rig.drain(*stalled[0]).back().reason == AGENTGPU_REASON_UNKNOWN_PROGRAM);
  }
}

TEST_CASE("more busy clients than a round holds, with inputs of several slots, all get exact answers") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    std::vector<Channel*> channels;
    for (uint64_t id = 0; id < 60; ++id) {
      Channel& channel = *channels.emplace_back(&rig.connect());
      for (uint64_t k = 0; k < 5; ++k) Rig::open(channel, id * 5 + k, "counter");
      for (uint64_t i = 0; i < 5 * (id + 1); ++i) {
        Rig::send(channel, id * 5 + i % 5, "add",
                  {{"a", kWide},
                   {"b", -kWide},
                   {"c", kWide},
                   {"d", -kWide},
                   {"e", kWide},
                   {"f", -kWide},
                   {"g", 1}});
      }
    }
    for (uint64_t id = 0; id < channels.size(); ++id) {
      std::map<uint64_t, int64_t> counts;
      const std::vector<Heard> decisions = rig.drain(*channels[id]);
      CHECK(decisions.size() == 5 * (id + 2));
      for (const Decision& decision : decisions) {
        REQUIRE(decision.session.low / 5 == id);
        REQUIRE(decision.values[0] == counts[decision.session.low]++);
      }
    }
  });
}

void check_quiet_client_gets_its_turn(TeamKind team, int flooders) {
  CAPTURE(flooders);
  Rig rig(team);
  std::vector<Channel*> loud(flooders);
  for (Channel*& flooder : loud) flooder = &rig.connect();
  Channel& quiet = rig.connect();
  Rig::open(quiet, 1, "counter");
  rig.drain(quiet);
  for (Channel* flooder : loud) {
    for (int i = 0; i < 200; ++i) Rig::send(*flooder, 1, "add", {{"a", 1}});
  }
  Rig::send(quiet, 1, "add");
  // The total in its answer tells how many of the flood's events went first.
  const std::vector<Heard> heard = rig.drain(quiet);
  const auto answer = std::ranges::find_if(heard, [](const Heard& one) { return !one.has(AGENTGPU_NOTICE); });
  REQUIRE(answer != heard.end());
  CHECK(answer->values[0] <= flooders * device::CpuTeam::kWaves);
  CHECK(heard.back().values[0] == flooders * 200);
}

// Whose turn is next depends on how many windows fill a round, so many numbers are tried.
TEST_CASE("floods for one session leave a quiet client its turn") {
  on_every_team([](TeamKind team) {
    const int most = team == TeamKind::kKernel ? 3 : 16;
    for (int flooders = 3; flooders <= most; ++flooders) check_quiet_client_gets_its_turn(team, flooders);
  });
}

TEST_CASE("neighbouring values share a word if they fit it, and all arrive whole") {
  static constexpr int64_t kFirstMax = (1 << 24) - 1;
  struct Example {
    int64_t first;
    int64_t second;
    uint32_t slots;
  };
  on_every_team([](TeamKind team) {
    Rig rig(team, {.sessions_max = 100, .shards = 1});
    Channel& channel = rig.connect();
    const uint32_t& tail = rig.segment_of(channel).inputs.tail;
    // The text of a key follows a pair.
    REQUIRE(Rig::open_key(channel, "paired", "counter", {{"ring_ms", kFirstMax}, {"total", 200}}));
    const Heard opened = rig.only(channel);
    CHECK(rig.list(channel).at(0).key_text == "paired");
    int64_t total = 200;
    for (const auto [first, second, slots] : std::initializer_list<Example>{{0, 0, 1},
                                                                            {kFirstMax, 255, 1},
                                                                            {kFirstMax + 1, 255, 2},
                                                                            {300, 256, 2},
                                                                            {-1, 0, 2},
                                                                            {300, -1, 2}}) {
      CAPTURE(first);
      CAPTURE(second);
      Input input = event(opened.session, 0);
      input.run = opened.run;
      const uint32_t before = tail;
      const Heard heard =
          rig.ask(channel, input, "add", {{"a", first}, {"b", second}, {"c", 7000}, {"d", -9000}});
      CHECK(tail - before == slots);
      CHECK(heard.values[0] == (total += first + second - 2000));
    }
    // A pair beside a wide value, and one in a later slot.
    const Heard mixed = rig.ask(channel, event(opened.session, 0), "add",
                                {{"h", 1}, {"g", 2}, {"f", kWide}, {"e", -8}, {"d", 1000}, {"c", 32}});
    CHECK(mixed.values[0] == total + kWide + 1027);
    for (const char* unknown : {"total", "no such name"}) {
      const Heard refused = rig.ask(channel, event(opened.session, 0), "add", {{"a", 1}, {unknown, 2}});
      CHECK(refused.reason == AGENTGPU_REASON_UNKNOWN_FIELD);
    }
  });
}

TEST_CASE("an input that can't be encoded stops a submit there") {
  Rig rig(TeamKind::kCpu);
  Channel& channel = rig.connect();
  const std::array<Value, 9> nine{};
  const std::array inputs{resume({1, 0}), event({1, 0}, 1, nine), resume({2, 0})};
  CHECK(channel.submit(inputs) == 1);
  CHECK(std::string(client::problem_with(inputs[1])) == "an event has at most 8 fields");
}

}  // namespace
}  // namespace agentgpu::test
