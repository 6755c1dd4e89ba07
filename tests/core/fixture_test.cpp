// The folders in fixtures/ were written by `run_first_half`, and must open for ever. So change neither it nor
// the programs: for a new format, set AGENTGPU_NEW_FIXTURE to a folder's path, and add that.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <deque>
#include <filesystem>
#include <set>

#include "agentgpu/agentgpu.hpp"
#include "client/channel.hpp"
#include "client/key.hpp"
#include "core/durable/history.hpp"
#include "core/durable/state_tools.hpp"
#include "core/runtime.hpp"
#include "device/cpu/cpu_backend.hpp"
#include "journal/format.hpp"
#include "program/compile.hpp"
#include "tests/journal/simulated_disk.hpp"

namespace agentgpu::test {
namespace {

namespace fs = std::filesystem;

std::string survey(int version) {
  return fmt::format(R"toml(
name = "survey"
start = "asking"
deadline = 90_000
vars = {{ copies = 1, sum = 0, version = {} }}
events = {{ answer = ["value"], share = [], finish = [], spin = [] }}
states.asking = {{ call = "ask", count = "copies", timeout = 60_000, args = {{ sum = "sum" }} }}
states.sharing = {{ call = "work", queue = "pool", count = "copies", args = {{ luck = "random(1000)" }} }}
states.spinning = {{ rules = [{{ goto = "spinning" }}] }}
states.done = {{ final = true, args = {{ sum = "sum", version = "version", age = "age" }} }}
rules = [
  {{ on = "answer", set = {{ sum = "sum + event.value + random(10)" }} }},
  {{ on = "share", goto = "sharing" }},
  {{ on = "finish", goto = "done" }},
  {{ on = "spin", goto = "spinning" }},
  {{ on = "timeout", set = {{ sum = "sum - age" }} }},
  {{ on = "deadline", goto = "done" }},
]
)toml",
                     version);
}

constexpr std::array kKeys{"old",     "fan-out", "wide \xE2\x9C\x93, and longer than one piece",
                           "shared",  "kept",    "ended",
                           "faulted", "closed"};

class Harness {
 public:
  Harness(journal::Disk* disk, int64_t start_ms,
          core::Compaction compaction = {.slack_bytes = 0, .images_min = 1})
      : now_ms_(start_ms),
        runtime_(device::make_cpu_backend(),
                 {.engine = {.sessions_max = 100, .retention_ms = 70'000},
                  .compaction = compaction,
                  .host_ns = [this] { return now_ms_ * device::kNsPerMs; },
                  .wall_ns = [this] { return (1'798'000'000'000 + now_ms_) * device::kNsPerMs; },
                  .pair = [this](const journal::StorePosition&) { return &pairing_; }},
                 disk) {
    for (const auto& away : runtime_.away()) runtime_.detach(away.port);
  }

  void run_first_half() {
    load("uid:1000", 1);
    load("shared:team", 7);
    connect("shared:team");
    send(AGENTGPU_OPEN, "old", "survey", "sum", 5);
    connect("uid:1000");
    send(AGENTGPU_OPEN, "old", "survey");
    now_ms_ = 1000;
    load("uid:1000", 2);
    for (const char* key : std::span(kKeys).subspan(1)) send(AGENTGPU_OPEN, key, "survey", "copies", 70);
    send(AGENTGPU_EVENT, kKeys[2], "answer", "value", INT64_MIN / 3);
    for (const uint32_t index : {0, 69}) send(AGENTGPU_EVENT, "fan-out", "answer", "value", 9, 1, index);
    for (const char* key : {"kept", "ended"}) send(AGENTGPU_EVENT, key, "finish");
    send(AGENTGPU_EVENT, "faulted", "spin");
    send(AGENTGPU_EVENT, "shared", "share");
    connect("uid:1000");
    submit(serve(channel().find_name("pool"), 3));
    send(AGENTGPU_EVENT, "shared", "answer", "value", 4, 2, 1);
    run();
  }

  void close_one() { send(AGENTGPU_CLOSE, "closed"); }

  // Brings a new name, and a version that is freed at once.
  void load_and_unload() {
    constexpr std::string_view kText = "name = 'guest'\nstart = 'alone'\n[states.alone]";
    const core::Space space = runtime_.space("uid:1000");
    runtime_.load(space, program::compile(kText, "guest"), kText);
    runtime_.unload(*runtime_.library().find(space, "guest"));
    REQUIRE(runtime_.free_unused() == 1);
  }

  void end_first_half() {
    close_one();
    for (const Connection& connection : connections_) runtime_.detach(connection.port);
    now_ms_ = 30'000;
  }

  void answer_all_and_leave() {
    connect("uid:1000");
    for (const char* key : kKeys) send(AGENTGPU_EVENT, key, "answer", "value", 3);
    runtime_.detach(connections_.back().port);
  }

  std::multiset<std::string> run_second_half() {
    heard_.clear();
    for (const char* space : {"shared:team", "uid:1000"}) {
      connect(space);
      REQUIRE(channel().submit_query({.is_ownerless = true}));
      for (const char* key : kKeys) send(AGENTGPU_INSPECT, key);
      for (const char* key : kKeys) send(AGENTGPU_RESUME, key);
    }
    submit(serve(channel().find_name("pool"), 100));
    for (const char* key : kKeys) send(AGENTGPU_EVENT, key, "answer", "value", 1);
    send(AGENTGPU_OPEN, "new", "survey");
    for (const int64_t ms : {59'999, 60'000, 61'000, 70'999, 71'000, 90'000, 91'000}) {
      now_ms_ = ms;
      for (const char* key : kKeys) send(AGENTGPU_INSPECT, key);
    }
    return heard_;
  }

 private:
  struct Connection {
    shm::PerShard<shm::Segment> segments{1};
    std::unique_ptr<client::Channel> channel;
    uint32_t port = 0;
  };

  client::Channel& channel() { return *connections_.back().channel; }

  void load(const std::string& space, int version) {
    runtime_.load(runtime_.space(space), program::compile(survey(version), "survey"), survey(version));
  }

  void connect(const std::string& name) {
    const core::Space space = runtime_.space(name);
    Connection& connection = connections_.emplace_back();
    connection.channel = std::make_unique<client::Channel>(connection.segments, runtime_.catalog(space));
    connection.port = runtime_.attach(space, connections_.size(), connection.segments);
  }

  void send(uint8_t kind, std::string_view key, const char* name = "", const char* field = nullptr,
            int64_t value = 0, uint32_t call = 0, uint32_t index = 0) {
    const Value named{field != nullptr ? channel().find_name(field) : Name{0}, value};
    Input input =
        event(client::hash_key(key), channel().find_name(name), {&named, field != nullptr ? 1U : 0U});
    input.kind = kind;
    input.call = call;
    input.index = index;
    if (kind == AGENTGPU_OPEN) {
      input.key = key.data();
      input.key_bytes = static_cast<uint32_t>(key.size());
      input.flags = key == "kept" ? AGENTGPU_KEEP : 0;
    } else if (kind == AGENTGPU_EVENT && key == kKeys[2]) {
      input.flags = AGENTGPU_HAS_SEQ;
      input.seq = -40;
    }
    submit(input);
  }

  void submit(const Input& input) {
    REQUIRE(channel().submit({&input, 1}) == 1);
    run();
  }

  void run() {
    device::NoObserver watcher;
    runtime_.run_at(now_ms_ * device::kNsPerMs, watcher);
    for (Decision decision{}; channel().poll({&decision, 1}) > 0; decision = {})
      heard_.insert(describe(decision));
  }

  std::string describe(const Decision& d) {
    std::string text =
        fmt::format("at {}: {:x} '{}' run {} status {} reason {} flags {} in {} call {}.{}/{} {:x} values {}",
                    now_ms_, d.session.low, std::string_view(d.key, d.key_bytes), d.run, d.status, d.reason,
                    d.flags, channel().name_text(d.state), d.call, d.index, d.count,
                    fmt::join(d.open_indexes, " "), fmt::join(d.values, d.values + d.value_count, " "));
    if (const agentgpu_inspection* seen = d.inspection) {
      text += fmt::format(" v{} age {} timers {} {} seq {} kept {}", seen->version, seen->age_ms,
                          seen->timeout_in_ms, seen->deadline_in_ms, seen->seq, seen->kept);
      for (const Value& var : std::span(seen->vars, seen->var_count))
        text += fmt::format(" {}={}", channel().name_text(var.name), var.value);
    }
    return text;
  }

  int64_t now_ms_;
  std::deque<Connection> connections_;
  journal::Pairing pairing_{.folder = 11, .start = 22, .store_commits = 33};
  core::Runtime runtime_;
  std::multiset<std::string> heard_;
};

std::multiset<std::string> uninterrupted_second_half() {
  Harness unbroken(nullptr, 0);
  unbroken.run_first_half();
  unbroken.end_first_half();
  return unbroken.run_second_half();
}

TEST_CASE("each stored folder goes on exactly as if its daemon had never stopped") {
  if (const char* path = std::getenv("AGENTGPU_NEW_FIXTURE")) {
    const auto disk = journal::open_folder(path, journal::Use::kOwnNew);
    Harness harness(disk.get(), 0, {});
    harness.load_and_unload();
    harness.run_first_half();
    harness.close_one();
  }
  const std::multiset<std::string> expected = uninterrupted_second_half();
  REQUIRE(expected.size() > 150);

  REQUIRE(fs::exists(FIXTURES "/format-1"));
  for (const fs::directory_entry& fixture : fs::directory_iterator(FIXTURES)) {
    CAPTURE(fixture.path());
    std::string copy = fs::temp_directory_path() / "agentgpu-XXXXXX";
    REQUIRE(::mkdtemp(copy.data()) != nullptr);
    fs::copy(fixture, copy);
    const auto disk = journal::open_folder(copy, journal::Use::kOwn);
    CHECK(core::verify(*disk).sessions == kKeys.size());
    Harness(disk.get(), 30'000).load_and_unload();
    const std::multiset<std::string> heard = Harness(disk.get(), 30'000).run_second_half();
    fs::remove_all(copy);
    CHECK(fmt::to_string(fmt::join(heard, "\n")) == fmt::to_string(fmt::join(expected, "\n")));
  }
}

TEST_CASE("the stored folder of format 2 names its payload store") {
  const journal::StorePosition mark =
      core::verify(*journal::open_folder(FIXTURES "/format-2", journal::Use::kRead)).mark;
  CHECK(std::array{mark.folder, mark.start, mark.store_commits} == std::array<uint64_t, 3>{11, 22, 33});
}

// Of its newest file.
uint32_t format_of(const SimulatedDisk& disk) {
  uint32_t format = 0;
  for (const auto& [name, bytes] : disk.files()) {
    if (journal::generation_of(name)) format = journal::read_file_header(bytes).value().version;
  }
  return format;
}

// Returns whether it came to its end.
bool start_on(SimulatedDisk& disk) try {
  const Harness harness(&disk, 30'000);
  return true;
} catch (const Crash&) {
  return false;
} catch (const journal::DiskError&) {
  return false;
}

SimulatedDisk::Files files_of(const fs::path& folder) {
  const auto fixture = journal::open_folder(folder, journal::Use::kRead);
  SimulatedDisk::Files files;
  for (const std::string& name : fixture->list()) files[name] = fixture->read(name).bytes;
  return files;
}

TEST_CASE("a journal of format 1 is raised before it gets a mark, and a crash at any point loses nothing") {
  const std::multiset<std::string> expected = uninterrupted_second_half();
  const SimulatedDisk::Files files = files_of(FIXTURES "/format-1-with-steps");

  std::set<uint32_t> formats_after_crashes;
  uint64_t seed = 0;
  for (const Fault fault :
       {Fault::kKill, Fault::kPowerLoss, Fault::kPowerLoss, Fault::kNoSpace, Fault::kIoError}) {
    for (uint64_t steps = 0;; ++steps) {
      SimulatedDisk disk(++seed, files);
      CAPTURE(seed);
      disk.arm(fault, steps);
      if (start_on(disk)) break;
      disk.restart();
      formats_after_crashes.insert(format_of(disk));
      // The first release must find either all that it knows, or a format that it refuses.
      CHECK((format_of(disk) == journal::kFormatVersion || core::verify(disk).mark.folder == 0));
      CHECK((Harness(&disk, 30'000).run_second_half() == expected));
      CHECK(format_of(disk) == journal::kFormatVersion);
      CHECK(std::ranges::all_of(disk.list(),
                                [](const auto& name) { return journal::generation_of(name).has_value(); }));
    }
  }
  CHECK(formats_after_crashes == std::set<uint32_t>{1, journal::kFormatVersion});
}

TEST_CASE("changes go on top of the sessions of each stored folder, through one restart after another") {
  Harness unbroken(nullptr, 0);
  unbroken.run_first_half();
  unbroken.end_first_half();
  for (int i = 0; i < 2; ++i) unbroken.answer_all_and_leave();
  const std::multiset<std::string> expected = unbroken.run_second_half();
  REQUIRE((expected != uninterrupted_second_half()));

  for (const fs::directory_entry& fixture : fs::directory_iterator(FIXTURES)) {
    CAPTURE(fixture.path());
    SimulatedDisk disk(1, files_of(fixture));
    for (int i = 0; i < 2; ++i) Harness(&disk, 30'000, {}).answer_all_and_leave();
    CHECK((Harness(&disk, 30'000).run_second_half() == expected));
  }
}

TEST_CASE("history reads the changes in the stored folder of format 3") {
  const auto disk = journal::open_folder(FIXTURES "/format-3", journal::Use::kRead);
  journal::Reader reader(*disk);
  const core::History history =
      core::read_history(reader, std::bit_cast<shm::Key>(client::hash_key("fan-out")), 10);
  REQUIRE(history.steps.size() == 3);
  const core::PastStep& last = history.steps.back();
  CHECK(fmt::format("{} {}.{} in {}, line {}", last.name, last.answered_call, last.index, last.to,
                    last.rules.at(0).line) == "answer 1.69 in asking, line 12");
  CHECK(last.fields == core::NamedValues{{"value", 9}});
  CHECK(last.changes.size() == 1);
}

}  // namespace
}  // namespace agentgpu::test
