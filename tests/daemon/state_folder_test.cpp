// What a daemon does when its state folder is full, damaged, taken or too large for it.
#include <doctest/doctest.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "journal/reader.hpp"
#include "journal/writer.hpp"
#include "tests/daemon/support/agents.hpp"
#include "tests/daemon/support/payloads.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

constexpr int kDiskFailed = 4;
constexpr int kDamaged = 5;

// By path.
std::map<std::string, std::string> files_of(const DaemonDir& dir) {
  std::map<std::string, std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(dir.state_dir())) {
    if (entry.is_regular_file()) files[entry.path()] = contents_of(entry.path());
  }
  return files;
}

uintmax_t journal_bytes_in(const DaemonDir& dir) {
  uintmax_t bytes = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(dir.state_dir())) {
    if (!journal::generation_of(entry.path().filename().native())) continue;
    std::error_code gone;
    const uintmax_t size = entry.file_size(gone);
    bytes += gone ? 0 : size;
  }
  return bytes;
}

// Checks that a start fails with that code and changes nothing. Returns what it said.
std::string refusal_to_start(const DaemonDir& dir, int code, std::vector<std::string> flags = {}) {
  const auto before = files_of(dir);
  fs::remove(dir.log());
  Daemon daemon(dir, {.flags = std::move(flags), .waits = false});
  CHECK(daemon.end(0) == code);
  CHECK((files_of(dir) == before));
  return daemon.log();
}

// Adds 1 in bursts until the daemon ends. Returns how often; `counter.total` is how many were decided.
int64_t count_until_it_ends(const Daemon& daemon, Counter& counter) {
  int64_t sent = 0;
  for (bool has_gone = false;;) {
    REQUIRE(sent < 1'000'000);
    if (sent == counter.total) {
      for (int i = 0; i < 50; ++i, ++sent) counter.client.submit(counter.add_one());
    }
    if (const std::optional<Decision> decision = counter.client.wait(10ms)) {
      REQUIRE(decision->values[0] == ++counter.total);
    } else if (has_gone) {
      return sent;
    } else {
      has_gone = has_ended(daemon.pid());
    }
  }
}

int64_t total_in_a_copy(const DaemonDir& dir) {
  const DaemonDir copy(Mode::kDurable);
  fs::copy(dir.state_dir(), copy.state_dir(), kWholeFolder);
  const Daemon daemon(copy);
  Client observer(copy.socket());
  return total_of(observer, "a");
}

void check_full_disk(const DaemonDir& dir, const Launch& launch, const std::function<void(pid_t)>& take_room,
                     const std::function<void()>& give_room, int cause) {
  Daemon daemon(dir, launch);
  Counter counter(dir, "a");
  take_room(daemon.pid());
  const int64_t sent = count_until_it_ends(daemon, counter);
  CHECK(daemon.end(0) == kDiskFailed);
  CHECK_MESSAGE(mentions(daemon.log(), std::generic_category().message(cause)), daemon.log());
  CHECK(total_in_a_copy(dir) >= counter.total);

  give_room();
  daemon.start();
  while (counter.total < sent) REQUIRE(counter.next().values[0] == ++counter.total);
  counter.step();
}

TEST_CASE("at a limit on file size the daemon stops with the cause, and shows no decision that it lost") {
  for (const Launch& launch : {Launch{}, Launch{.before_exec = refuse_io_uring}}) {
    const auto limit_files = [](pid_t daemon) {
      const rlimit limit{100 << 10, 100 << 10};
      REQUIRE(::prlimit(daemon, RLIMIT_FSIZE, &limit, nullptr) == 0);
    };
    check_full_disk(
        DaemonDir(Mode::kDurable), launch, limit_files, [] {}, EFBIG);
  }
}

// Without root's rights it takes a user namespace too, in which we are who we were.
bool unshare_mounts() {
  const std::array maps{std::pair{"uid_map", ::geteuid()}, std::pair{"gid_map", ::getegid()}};
  if (::unshare(CLONE_NEWNS) != 0) {
    if (::unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) return false;
    std::ofstream("/proc/self/setgroups") << "deny";
    for (const auto& [file, id] : maps)
      std::ofstream(fs::path("/proc/self") / file) << fmt::format("{0} {0} 1", id);
  }
  return ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
}

bool mount_small_disk(const DaemonDir& dir) {
  fs::create_directory(dir.state_dir());
  return unshare_mounts() && ::mount("tmpfs", dir.state_dir().c_str(), "tmpfs", 0, "size=32m,mode=700") == 0;
}

TEST_CASE("on a full disk the daemon stops with the cause, and its client goes on once there is room" *
          doctest::test_suite("full_disk")) {
  constexpr int kCannotMount = 1;
  for (const Launch& launch : {Launch{}, Launch{.before_exec = refuse_io_uring}}) {
    const int code = [&] {
      const DaemonDir dir(Mode::kDurable);
      return wait_for(spawn([&] {
        if (!mount_small_disk(dir)) return kCannotMount;
        shm::Descriptor filler(::open(dir.state_dir().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600));
        const auto fill = [&](pid_t) {
          const auto room = static_cast<off_t>(fs::space(dir.state_dir()).available);
          REQUIRE(::fallocate(filler.get(), 0, 0, room - 10'000) == 0);
        };
        check_full_disk(
            dir, launch, fill, [&] { REQUIRE(::ftruncate(filler.get(), 0) == 0); }, ENOSPC);
        return 0;
      }));
    }();
    if (code == kCannotMount) skip("mounting a tmpfs is not allowed here");
    CHECK(code == 0);
  }
}

TEST_CASE("a payload that fills the disk stops the daemon with the cause, and is stored once there is room" *
          doctest::test_suite("full_disk")) {
  constexpr int kCannotMount = 1;
  const int code = [] {
    const DaemonDir dir(Mode::kDurable);
    return wait_for(spawn([&] {
      if (!mount_small_disk(dir)) return kCannotMount;
      Daemon daemon(dir);
      const Client client(dir.socket());
      Store store(dir.socket(), client.get());
      CHECK(put(store, "before", "kept"));
      shm::Descriptor filler(::open(dir.state_dir().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600));
      const auto room = static_cast<off_t>(fs::space(dir.state_dir()).available);
      REQUIRE(::fallocate(filler.get(), 0, 0, room - 2'000'000) == 0);

      const std::string large(4'000'000, 'x');
      store.submit(std::array{store_request(AGENTGPU_ADD, "large", "", large)});
      CHECK(eventually([&] { return store.wait(10ms) || has_ended(daemon.pid()); }));
      CHECK(daemon.end(0) == kDiskFailed);
      CHECK_MESSAGE(mentions(daemon.log(), "disk is full"), daemon.log());
      CHECK_FALSE(store.wait(0ms));

      filler = {};
      daemon.start();
      CHECK(store.wait(kPatience).value().empty());
      CHECK((get(store, "large") == large));
      CHECK(get(store, "before") == "kept");
      return 0;
    }));
  }();
  if (code == kCannotMount) skip("mounting a tmpfs is not allowed here");
  CHECK(code == 0);
}

TEST_CASE(
    "a folder that is removed or moved stops its daemon by the next commit, and nobody hears of success") {
  for (const bool is_moved : {false, true}) {
    for (const bool is_payload : {false, true}) {
      CAPTURE(is_moved);
      CAPTURE(is_payload);
      const DaemonDir dir(Mode::kDurable);
      Daemon daemon(dir);
      Counter counter(dir, "a");
      Store store(dir.socket());
      CHECK(put(store, "k", "kept"));
      if (is_moved) {
        fs::rename(dir.state_dir(), dir.folder() + "/moved");
      } else {
        fs::remove_all(dir.state_dir());
      }
      if (is_payload) {
        CHECK(try_to_put(store, "k", "lost") == AGENTGPU_ERROR_CLOSED);
      } else {
        counter.client.submit(counter.add_one());
      }
      CHECK(daemon.end(0) == kDiskFailed);
      CHECK_MESSAGE(mentions(daemon.log(), "was removed, moved or replaced"), daemon.log());
      CHECK_FALSE(counter.client.wait(0ms));
    }
  }
}

// Each half then knows of the other's work. The kill leaves the store's log beside it.
void write_both_halves(const DaemonDir& dir) {
  Daemon daemon(dir);
  Counter counter(dir, fmt::format("{}", shm::monotonic_ns()));
  Store store(dir.socket());
  for (int i = 0; i < 2; ++i) {
    CHECK(put(store, "k", "data"));
    counter.step();
  }
  daemon.kill();
}

void copy_files(const DaemonDir& from, std::string_view prefix, const DaemonDir& to) {
  fs::create_directory(to.state_dir());
  for (const fs::directory_entry& entry : fs::directory_iterator(from.state_dir())) {
    if (entry.path().filename().native().starts_with(prefix))
      fs::copy(entry, to.state_dir() / entry.path().filename(), kWholeFolder);
  }
}

TEST_CASE(
    "halves from different folders or moments, or one alone, are refused with the cause and left as they "
    "are") {
  const DaemonDir now(Mode::kDurable);
  const DaemonDir earlier(Mode::kDurable);
  const DaemonDir branch(Mode::kDurable);
  const DaemonDir other(Mode::kDurable);
  const DaemonDir none(Mode::kDurable);
  write_both_halves(now);
  for (const DaemonDir* copy : {&earlier, &branch}) copy_files(now, "", *copy);
  for (const DaemonDir* dir : {&now, &branch, &other}) write_both_halves(*dir);
  fs::create_directory(none.state_dir());

  struct Mix {
    const DaemonDir& journal;
    const DaemonDir& store;
    std::string cause;
  };
  for (const Mix& mix :
       {Mix{now, other, "from different folders"},
        Mix{now, earlier, "the payload store is older than the journal"},
        Mix{earlier, now, "the journal is older than the payload store"},
        Mix{branch, now, "the payload store"},  // Either may be ahead.
        Mix{now, none, "the payload store is missing"}, Mix{none, now, "the journal is missing"}}) {
    CAPTURE(mix.cause);
    const DaemonDir dir(Mode::kDurable);
    copy_files(mix.journal, "journal", dir);
    copy_files(mix.store, "store", dir);
    const std::string log = refusal_to_start(dir, kDamaged);
    CHECK_MESSAGE(mentions(log, mix.cause), log);
  }
  copy_files(now, "store", none);
  copy_files(now, "clients", none);
  CHECK(mentions(refusal_to_start(none, 1), "has lost its journal"));
}

struct BlockPosition {
  std::string path;
  uint64_t offset;  // Of a block's header.
  uint64_t body_bytes;
};

std::vector<BlockPosition> blocks_of(const DaemonDir& dir) {
  const std::unique_ptr<journal::Disk> disk = journal::open_folder(dir.state_dir(), journal::Use::kRead);
  journal::Reader reader(*disk);
  std::vector<BlockPosition> spots;
  while (const auto block = reader.next())
    spots.push_back({std::string(block->path), block->offset, block->body.size()});
  return spots;
}

void flip_a_bit(const BlockPosition& block) {
  const auto offset =
      static_cast<std::streamoff>(block.offset + journal::kBlockHeaderBytes + block.body_bytes / 2);
  std::fstream file(block.path);
  const int byte = file.seekg(offset).get();
  REQUIRE(file.seekp(offset).put(static_cast<char>(byte ^ 4)).good());
}

TEST_CASE(
    "damage, even to the last block, stops the start, is named by file and offset, and is left as it is") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Counter counter(dir, "a");
  for (int i = 0; i < 10; ++i) counter.step();
  daemon.kill(SIGTERM);
  const std::vector<BlockPosition> blocks = blocks_of(dir);
  for (const BlockPosition& block : {blocks.front(), blocks.at(blocks.size() / 2), blocks.back()}) {
    flip_a_bit(block);
    const std::string log = refusal_to_start(dir, kDamaged);
    CHECK_MESSAGE(mentions(log, fmt::format("{}, offset {}:", block.path, block.offset)), log);
    flip_a_bit(block);
  }
  daemon.start();
  counter.step();
}

TEST_CASE("a torn tail is cut and logged, and the client's input in it takes effect once") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Counter counter(dir, "a");
  counter.step();
  daemon.kill();
  // The torn block is one that a daemon wrote in a copy, which no client of this folder has seen.
  const DaemonDir copy(Mode::kDurable);
  fs::copy(dir.state_dir(), copy.state_dir(), kWholeFolder);
  {
    const Daemon other(copy);
    Counter(copy, "b").step();
  }
  const BlockPosition torn = blocks_of(copy).at(blocks_of(dir).size());
  fs::resize_file(torn.path, torn.offset + journal::kBlockHeaderBytes + torn.body_bytes / 2);
  fs::copy_file(torn.path, blocks_of(dir).back().path, fs::copy_options::overwrite_existing);

  counter.client.submit(counter.add_one());
  daemon.start();
  CHECK(mentions(daemon.log(), "cut a torn tail"));
  CHECK(counter.next().values[0] == ++counter.total);
  fs::remove(dir.log());
  daemon.restart(SIGTERM);
  CHECK_FALSE(mentions(daemon.log(), "torn"));
  counter.step();
}

TEST_CASE("a state folder takes one daemon, on whatever socket") {
  const DaemonDir dir(Mode::kDurable);
  Daemon first(dir);
  Counter counter(dir, "a");
  const DaemonDir other;
  Daemon second(other, {.flags = {"--state-dir", dir.state_dir() + "/."}, .waits = false});
  CHECK(second.end(0) == 1);
  CHECK(mentions(second.log(), "another agentgpud"));
  counter.step();
  first.restart();
  counter.step();
}

TEST_CASE("a folder with someone's files, a lost journal or half a backup is refused, and left as it is") {
  for (const auto& [file, cause] : {std::pair{"clients/acme.txt", "not agentgpud's"},
                                    {"clients/0123456789abcdef", "lost its journal"},
                                    {"copying-journal-0000000001", "interrupted"}}) {
    const DaemonDir dir(Mode::kDurable);
    const auto path = std::filesystem::path(dir.state_dir()) / file;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path).flush();
    Daemon daemon(dir, {.waits = false});
    CHECK(daemon.end(0) == 1);
    CHECK(mentions(daemon.log(), cause));
    CHECK(std::filesystem::exists(path));
    CHECK(std::distance(std::filesystem::directory_iterator(dir.state_dir()), {}) == 1);
  }
}

// Submits that many, a few hundred at a time, and checks that all are applied.
void apply_all(Client& client, int count, const std::function<void(const std::string& key)>& submit) {
  for (int first = 0; first < count; first += 500) {
    const int end = std::min(count, first + 500);
    for (int i = first; i < end; ++i) submit(fmt::format("{:-<100}", i));
    for (int i = first; i < end; ++i) REQUIRE(next_decision(client).status == AGENTGPU_APPLIED);
  }
}

TEST_CASE("a table that is too small for the live sessions is refused by name, and changes nothing") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Client client = connect_with(dir, kCounter);
  apply_all(client, 300, [&](const std::string& key) { client.submit(open(key, client.name("counter"))); });
  apply_all(client, 200, [&](const std::string& key) { client.submit(close(session_of(key))); });
  daemon.kill();
  const std::string log = refusal_to_start(dir, 1, {"--max-sessions=99"});
  CHECK_MESSAGE(mentions(log, "--max-sessions"), log);

  // The journal held more on the way, but that is no reason to refuse.
  daemon.launch.flags = {"--max-sessions=100"};
  daemon.start();
  CHECK(ask(client, open("one more", client.name("counter"))).reason == AGENTGPU_REASON_TABLE_FULL);
  CHECK(list(Which::kAll, dir.socket()).size() == 100);
}

TEST_CASE("disk use follows the live sessions: not up with events, and down after closes") {
  constexpr int kSessions = 6000;
  const DaemonDir dir(Mode::kDurable);
  const Daemon daemon(dir, {.slack_kb = 64});
  Counter counter(dir, "a");
  Client& client = counter.client;
  apply_all(client, kSessions,
            [&](const std::string& key) { client.submit(open(key, client.name("counter"))); });
  const uintmax_t opened_bytes = journal_bytes_in(dir);
  const Name add = client.name("add");
  for (int lap = 0; lap < (kIsSanitized ? 2 : 15); ++lap) {
    apply_all(client, kSessions, [&](const std::string& key) { client.submit(event(session_of(key), add)); });
    CHECK(journal_bytes_in(dir) <= 6 * opened_bytes);
  }
  apply_all(client, kSessions, [&](const std::string& key) { client.submit(close(session_of(key))); });
  CHECK_MESSAGE(eventually([&] { return journal_bytes_in(dir) <= opened_bytes / 4; }), journal_bytes_in(dir),
                " of ", opened_bytes);
  counter.step();
}

TEST_CASE("the sessions of an owner that died while the daemon was down can be listed and resumed") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  const std::array<std::string, 3> keys{"a", "ключ", std::string(200, 'k')};
  Child owner([&](const Child::Pause& pause) {
    std::deque<Counter> counters;
    for (const std::string& key : keys) counters.emplace_back(dir, key).step();
    pause();
  });
  const Counter living(dir, "living");
  daemon.kill();
  owner.kill();
  daemon.start();

  std::vector<Listed> left;
  REQUIRE(eventually([&] { return (left = list(Which::kOwnerless, dir.socket())).size() >= keys.size(); }));
  CHECK(std::ranges::is_permutation(left, keys, {}, &Listed::key));
  Client heir(dir.socket());
  for (const Listed& listed : left) {
    CHECK(fmt::format("{} {} {}", listed.program, listed.version, listed.state) == "counter 1 counting");
    const Decision call = ask(heir, resume(listed.session));
    CHECK(call.run == listed.run);
    CHECK(call.call == 2);
    CHECK(call.flags == (AGENTGPU_CALL | AGENTGPU_REDELIVERED | AGENTGPU_OPEN_INDEXES));
    CHECK(ask(heir, answer(call, heir.name("finish"))).values[0] == 1);
  }
  CHECK(list(Which::kOwnerless, dir.socket()).empty());
}

TEST_CASE("a client is told when its daemon comes back without its state") {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  Counter counter(dir, "a");
  daemon.kill();
  fs::remove_all(dir.state_dir());
  daemon.start();
  Decision decision;
  CHECK(agentgpu_wait(counter.client.get(), &decision, 1, 60'000) == AGENTGPU_ERROR_CLOSED);
}

}  // namespace
}  // namespace agentgpu::test
