// A durable daemon is killed: under load, while it starts, and with a timer running.
#include <doctest/doctest.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <filesystem>
#include <random>
#include <thread>

#include "tests/daemon/support/agents.hpp"
#include "tests/device/programs.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using doctest::test_suite;

// Sessions that only lie there, and so many that a compaction takes several commits to carry them over.
constexpr int kSleepers = 3000;

void open_sleepers(const DaemonDir& dir) {
  Client client = connect_with(dir, kCounter);
  for (int i = 0; i < kSleepers; ++i) {
    client.submit(
        open(std::to_string(i), client.name("counter"), std::array{Value{client.name("total"), i}}));
    if (i % 500 != 499) continue;
    for (int k = 0; k < 500; ++k) REQUIRE(next_decision(client).status == AGENTGPU_APPLIED);
  }
}

void check_sleepers(const DaemonDir& dir) {
  Client client(dir.socket());
  int count = 0;
  for (const Listed& listed : list(Which::kOwnerless, dir.socket())) {
    if (listed.key.find_first_not_of("0123456789") != std::string::npos) continue;
    Input input = resume(listed.session);
    input.tag = std::stoi(listed.key);
    client.submit(input);
    ++count;
  }
  REQUIRE(count == kSleepers);
  for (int i = 0; i < count; ++i) {
    const Decision decision = next_decision(client);
    REQUIRE(decision.values[0] == decision.tag);
  }
}

void kill_under_load(int kills, const std::function<void()>& before_exec) {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir, {.flags = {"--max-sessions=10000"}, .slack_kb = 16, .before_exec = before_exec});
  open_sleepers(dir);
  BusyClients busy(dir);
  daemon.launch.waits = false;
  std::mt19937 random(std::random_device{}());
  uint64_t compactions = 0;
  for (int kill = 0; kill < kills; ++kill) {
    CAPTURE(kill);
    // A quarter come during start-up, a quarter while clients return, and the rest with all at work.
    const size_t members =
        std::array<size_t, 4>{BusyClients::kMembers, 0, BusyClients::kMembers, 1}.at(kill % 4);
    busy.await_progress(members);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 20'000));
    if (members > 0) compactions += shown(dir.status()->journal.compactions);
    // Events that wait leave a ring stepped out of order, for a daemon of any policy to go on from.
    const char* const policy =
        std::array{"--policy=eager", "--policy=cohort", "--policy=window"}.at(kill % 3);
    daemon.launch.flags = {"--max-sessions=10000", policy, "--min-batch=3", "--max-batch=4",
                           "--deadline=2ms"};
    daemon.restart();
  }
  daemon.launch.waits = true;
  busy.await_progress();
  busy.finish();
  daemon.restart();
  busy.audit();
  check_sleepers(dir);
  CHECK(eventually([&] { return dir.client_locks() == 0; }));
  CHECK(compactions > 0);
  fmt::print("{} kills, {} decisions, {} compactions\n", kills, busy.decisions(), compactions);
}

TEST_CASE("200 kills under load lose no decision and apply no input twice" * test_suite("kills")) {
  kill_under_load(scaled(200, 20), {});
}

TEST_CASE("kills without io_uring lose no decision and apply no input twice" * test_suite("kills")) {
  kill_under_load(scaled(24, 12), refuse_io_uring);
}

TEST_CASE("a kill loses no waiting event, and repeats none that was stepped ahead of it" *
          test_suite("kills")) {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir, {.flags = {"--policy=cohort", "--deadline=60s"}});
  Client client = connect_with(dir, kCounter);
  const std::array one{Value{client.name("a"), 1}};
  for (const char* key : {"waits", "passes"}) ask(client, open(key, client.name("counter")));
  for (const char* key : {"waits", "passes"}) client.submit(event(session_of(key), client.name("add"), one));
  client.submit(resume(session_of("passes")));
  for (int i = 0; i < 2; ++i) CHECK(next_decision(client).session.low == session_of("passes").low);

  daemon.restart();  // The client has not come back by the second.
  daemon.launch.flags = {};
  daemon.restart();
  CHECK(next_decision(client).session.low == session_of("waits").low);
  for (const char* key : {"waits", "passes"}) CHECK(total_of(client, key) == 1);
}

// Opens a 1,000 ms timer at 0, and has the daemon down from 400 ms until `back_at`.
void check_timer_fires_once(std::chrono::milliseconds back_at) {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Client client = connect_with(dir, kApproval);
  const auto asked = Clock::now();
  ask(client, open("a", client.name("approval")));
  const auto answered = Clock::now();
  std::this_thread::sleep_until(asked + 400ms);
  daemon.kill();
  std::this_thread::sleep_until(asked + back_at);
  daemon.start();

  // An input goes after a timer that is due, so this tells a late one however busy the machine is. The
  // margin is less than the time that the daemon was down.
  std::optional<Decision> fired =
      client.wait(std::chrono::ceil<std::chrono::milliseconds>(answered + 1200ms - Clock::now()));
  if (fired) CHECK(Clock::now() - asked >= 1000ms);
  client.submit(inspect(session_of("a")));
  if (!fired) fired = next_decision(client);
  REQUIRE(fired->status == AGENTGPU_TIMER);
  CHECK(next_decision(client).inspection != nullptr);

  daemon.restart();
  const Decision inspected = ask(client, inspect(session_of("a")));
  REQUIRE(inspected.inspection != nullptr);
  CHECK(inspected.inspection->vars[1].value == 1);
}

TEST_CASE("a 1,000 ms timer fires once and never early when the daemon is killed at 400 ms" *
          test_suite("timers")) {
  check_timer_fires_once(700ms);
  check_timer_fires_once(5000ms);
}

// A daemon whose main thread moves one system call at a time.
class Stepper {
 public:
  explicit Stepper(const DaemonDir& dir)
      : dir_(dir),
        log_bytes_(contents_of(dir.log()).size()),
        daemon_(dir, {.before_exec = [] { ::ptrace(PTRACE_TRACEME, 0, nullptr, nullptr); }, .waits = false}) {
    await_stop();
    REQUIRE(::ptrace(PTRACE_SETOPTIONS, daemon_.pid(), nullptr, PTRACE_O_TRACESYSGOOD) == 0);
    // Loading the program is not its start-up.
    while (!names_the_place()) advance();
  }

  // Makes the next system call. Returns false once the daemon has said that it listens.
  bool step() {
    advance();
    advance();
    return !mentions(daemon_.log().substr(log_bytes_), "listening on");
  }

  void kill() { daemon_.kill(); }

 private:
  void await_stop() {
    int status = 0;
    ::waitpid(daemon_.pid(), &status, 0);
    REQUIRE_MESSAGE(WIFSTOPPED(status), daemon_.log());
  }

  // To the next entry into a system call, or exit from one.
  void advance() {
    REQUIRE(::ptrace(PTRACE_SYSCALL, daemon_.pid(), nullptr, nullptr) == 0);
    await_stop();
  }

  [[nodiscard]] bool names_the_place() const {
    __ptrace_syscall_info call{};
    REQUIRE(::ptrace(PTRACE_GET_SYSCALL_INFO, daemon_.pid(), sizeof call, &call) > 0);
    if (call.op != PTRACE_SYSCALL_INFO_ENTRY) return false;
    const shm::Descriptor memory(::open(fmt::format("/proc/{}/mem", daemon_.pid()).c_str(), O_RDONLY));
    return std::ranges::any_of(std::span(call.entry.args, 2), [&](uint64_t address) {
      std::string text(dir_.folder().size(), '\0');
      return ::pread(memory.get(), text.data(), text.size(), static_cast<off_t>(address)) > 0 &&
             text == dir_.folder();
    });
  }

  const DaemonDir& dir_;
  size_t log_bytes_;
  Daemon daemon_;
};

// `prepare` comes before each start that is cut short, and `check` runs on the start after it.
void kill_at_points_of_start_up(const DaemonDir& dir, const std::function<void()>& prepare,
                                const std::function<void()>& check) {
  prepare();
  int calls = 0;
  Stepper whole(dir);
  while (whole.step()) ++calls;
  whole.kill();
  REQUIRE(calls >= 20);

  const int points = std::min(scaled(20, 20), calls);
  const int offset = static_cast<int>(std::random_device{}() % calls);  // Other points in each run.
  for (int point = 0; point < points; ++point) {
    const int calls_made = 1 + (point * calls + offset) / points;
    INFO("killed after ", calls_made, " of ", calls, " system calls");
    prepare();
    Stepper stepper(dir);
    for (int call = 0; call < calls_made; ++call) stepper.step();
    stepper.kill();
    const Daemon daemon(dir);
    check();
  }
}

TEST_CASE("a daemon killed at 20 points of its first start-up starts the next time" *
          test_suite("start_up")) {
  const DaemonDir dir(Mode::kDurable);
  const auto empty_the_place = [&] {
    std::filesystem::remove_all(dir.folder());
    std::filesystem::create_directory(dir.folder());
  };
  kill_at_points_of_start_up(dir, empty_the_place, [&] { Counter(dir, "a").step(); });
}

TEST_CASE("a daemon killed at 20 points of its recovery loses nothing" * test_suite("start_up")) {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir, {.slack_kb = 16});
  CheckedClient checked(dir, "a");
  // It leaves a killed daemon's files, with inputs in flight, a client that lives and one that died.
  const auto crash = [&] {
    if (daemon.pid() == 0) daemon.start();
    const Client doomed(dir.socket());
    checked.exchange();
    checked.top_up();
    daemon.kill();
  };
  kill_at_points_of_start_up(dir, crash, [&] {
    checked.settle();
    CheckedClient::audit(checked.client, "a", checked.decided);
    CHECK(eventually([&] { return dir.client_locks() == 1; }));
  });
}

TEST_CASE("100 sessions keep their version when the daemon is killed after a newer one is loaded") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Client client = connect_with(dir, errand(1));
  const Name program = client.name("errand");
  const Name finish = client.name("finish");
  for (int i = 0; i < 100; ++i) client.submit(open(std::to_string(i), program));
  for (int i = 0; i < 100; ++i) next_decision(client);
  CHECK(load("test.toml", errand(2), dir.socket()).version == 2);
  daemon.restart();

  ask(client, open("100", program));
  for (int i = 0; i <= 100; ++i) {
    const Decision result = ask(client, event(session_of(std::to_string(i)), finish));
    REQUIRE(value_of(result, client.name("version")) == (i < 100 ? 1 : 2));
  }
}

TEST_CASE("a client rides out SIGTERM and SIGKILL, with inputs from before and during the outage") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  CheckedClient checked(dir, "a");
  for (const int signal : {SIGTERM, SIGKILL}) {
    checked.top_up(100);
    daemon.kill(signal);
    checked.top_up(200);
    daemon.start();
    checked.settle();
    CHECK(is_owned(checked.client, "a 0"));
  }
}

TEST_CASE("a run number is not used again after a restart, even if its session was closed") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Client client = connect_with(dir, kCounter);
  uint64_t last_run = 0;
  for (int i = 0; i < 3; ++i) {
    const uint64_t run = ask(client, open("a", client.name("counter"))).run;
    CHECK(run > last_run);
    last_run = run;
    CHECK(ask(client, close(session_of("a"))).status == AGENTGPU_APPLIED);
    daemon.restart();
  }
}

}  // namespace
}  // namespace agentgpu::test
