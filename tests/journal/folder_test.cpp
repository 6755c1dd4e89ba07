// The journal on a real file system: writes, errors, ownership and copies.
#include <doctest/doctest.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <future>
#include <thread>

#include "journal/copy.hpp"
#include "journal/file.hpp"
#include "tests/journal/blocks.hpp"
#include "tests/journal/simulated_disk.hpp"

namespace agentgpu::test {
namespace {

using namespace journal;
namespace fs = std::filesystem;

class Scratch {
 public:
  Scratch() { REQUIRE(mkdtemp(root_.data()) != nullptr); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(root_, ignored);
  }

  std::string operator/(const std::string& name) const { return fs::path(root_) / name; }

 private:
  std::string root_ = fs::temp_directory_path() / "agentgpu-journal-XXXXXX";
};

// On a thread of its own, since the filter can't be taken back.
std::unique_ptr<Disk> open_without_uring(const std::string& path) {
  const auto open = [&] {
    std::array<sock_filter, 4> filter{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
                                       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog program{filter.size(), filter.data()};
    shm::checked(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
    shm::checked(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), "prctl");
    return open_folder(path, Use::kOwn);
  };
  auto disk = std::async(std::launch::async, open).get();
  CHECK(disk->io_name() == "plain");
  return disk;
}

std::array<std::unique_ptr<Disk>, 2> open_both_ways(const Scratch& scratch) {
  if (!is_uring_allowed()) MESSAGE("skipped in part: io_uring is refused here");
  return {open_folder(scratch / "usual", Use::kOwn), open_without_uring(scratch / "plain")};
}

class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::signal(SIGXFSZ, SIG_IGN);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

TEST_CASE("blocks come back from a real folder, with and without io_uring") {
  const Scratch scratch;
  for (const auto& disk : open_both_ways(scratch)) {
    Bodies bodies{"first"};
    Writer writer = reopen(*disk);
    begin_file(writer, bodies.back());
    for (const int64_t wait_ns : {-1, 0, 1, 1'000'000}) {
      for (const size_t bytes : {1, 300'000}) {
        std::string block = block_of(bodies.emplace_back(bytes, static_cast<char>(bodies.size())));
        writer.start(block);
        while (!writer.finish(wait_ns)) std::this_thread::yield();
        writer.mark_end();
      }
    }
    begin_file(writer, bodies.emplace_back("next"));
    CHECK(read_all(*disk).bodies == bodies);

    writer.remove_older_files();
    CHECK(disk->list() == std::vector{writer.files().at(0).name});
    CHECK(read_all(*disk).bodies == Bodies{"next"});
  }
}

TEST_CASE("a short write is an error that names the file and the cause, and leaves a torn tail") {
  const Scratch scratch;
  for (const auto& disk : open_both_ways(scratch)) {
    {
      Writer writer = reopen(*disk);
      begin_file(writer, "first");
      const FileSizeLimit limit(1000);
      const std::string cause = "cannot write " + disk->path() + "/journal-0000000001: File too large";
      CHECK_THROWS_WITH_AS(append(writer, std::string(2000, 'x')), cause.c_str(), DiskError);
    }
    CHECK(read_all(*disk).torn_tail.value().bytes == 1000 - 69);
    Writer writer = reopen(*disk);
    append(writer, "second");
    CHECK(read_all(*disk).bodies == Bodies{"first", "second"});
    CHECK(!read_all(*disk).torn_tail);
  }
}

TEST_CASE("a failed write or sync is never reported as success") {
  for (const auto make : {is_uring_allowed() ? make_uring_file : make_plain_file, make_plain_file}) {
    const auto commit_to = [&](const char* path) {
      make(shm::Descriptor(open(path, O_WRONLY | O_CLOEXEC)), path)->commit(0, "bytes");
    };
    CHECK_THROWS_WITH_AS(commit_to("/dev/full"), "cannot write /dev/full: No space left on device",
                         DiskError);
    CHECK_THROWS_WITH_AS(commit_to("/dev/null"), "cannot sync /dev/null: Invalid argument", DiskError);
  }
}

TEST_CASE("closing a file waits for its commit") {
  const Scratch scratch;
  const auto disk = open_folder(scratch / "state", Use::kOwn);
  const std::string bytes(1 << 20, 'x');
  disk->create("file")->start_commit(0, bytes);
  CHECK(disk->read("file").bytes.size() == bytes.size());
}

TEST_CASE("a page that cannot be read is an error, not a signal") {
  const Scratch scratch;
  const shm::Descriptor empty(open((scratch / "empty").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  CHECK_THROWS_WITH_AS(map_contents(empty.get(), 1, "file"), "cannot read file: Input/output error",
                       DiskError);
}

TEST_CASE("a folder is private, and has one owner at a time") {
  const Scratch scratch;
  const std::string path = scratch / "deep/state";
  CHECK_THROWS_AS(open_folder(path, Use::kRead), DiskError);
  auto owner = open_folder(path + "/", Use::kOwnNew);
  owner->create("file");
  CHECK(fs::status(path).permissions() == fs::perms{0700});
  CHECK(fs::status(path + "/file").permissions() == fs::perms{0600});

  CHECK_THROWS_WITH(open_folder(path, Use::kOwn), ("another agentgpud is using " + path).c_str());
  CHECK(open_folder(path, Use::kRead)->list() == std::vector<std::string>{"file"});
  CHECK_THROWS_AS(open_folder(path, Use::kRead)->remove("file"), std::logic_error);
  owner.reset();
  CHECK_THROWS_WITH(open_folder(path, Use::kOwnNew), (path + " is not empty").c_str());
  CHECK_NOTHROW(open_folder(path, Use::kOwn));
}

// Two files, the newer of which has grown since its size was taken.
struct GrowingJournal {
  GrowingJournal() {
    Writer writer = reopen(*original);
    begin_file(writer, "a");
    append(writer, "b");
    begin_file(writer, "c");
    append(writer, "d");
    for (const auto& [name, bytes] : writer.files()) {
      descriptors.emplace_back(open((original->path() + "/" + name).c_str(), O_RDONLY | O_CLOEXEC));
      sources.push_back({name, descriptors.back().get(), bytes});
    }
    append(writer, "later");
  }

  Scratch scratch;
  std::unique_ptr<Disk> original = open_folder(scratch / "state", Use::kOwn);
  std::vector<shm::Descriptor> descriptors;
  std::vector<Source> sources;
};

TEST_CASE_FIXTURE(GrowingJournal,
                  "a copy that was interrupted never ends early, and a finished one is on disk") {
  bool has_finished = false;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    SimulatedDisk copy(seed);
    copy.arm(Fault::kPowerLoss, seed / 10);
    try {
      copy_files(sources, copy);
      has_finished = true;
    } catch (const Crash&) {
      CHECK(!has_finished);
    }
    copy.halt(Fault::kPowerLoss);
    copy.disarm();
    copy.restart();
    const Reading reading = read_all(copy);
    CHECK(reading.damage.empty());
    if (has_finished || reading.bodies.size() > 2)
      CHECK(reading.bodies == Bodies{"a", "b", "c", "d"});
    else if (!reading.bodies.empty())
      CHECK(reading.bodies == Bodies{"c", "d"});
  }
  CHECK(has_finished);
}

TEST_CASE_FIXTURE(GrowingJournal, "damage to the last block of a copy can't pass for a torn tail") {
  const auto copy = open_folder(scratch / "copy", Use::kOwnNew);
  copy_files(sources, *copy);
  copy->open(sources[1].name)->write(sources[1].bytes - 1, "D");
  CHECK_THROWS_AS(reopen(*copy), Damage);
}

TEST_CASE_FIXTURE(GrowingJournal, "a damaged journal is not copied") {
  original->open(sources[1].name)->write(sources[1].bytes - 1, "D");
  SimulatedDisk copy(1);
  CHECK_THROWS_WITH_AS(copy_files(sources, copy), "journal-0000000002, offset 65: block 4 is damaged",
                       Damage);
  CHECK(Reader(copy).is_empty());
}

}  // namespace
}  // namespace agentgpu::test
