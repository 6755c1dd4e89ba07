// What the reader makes of intact, torn and damaged files, and what the writer leaves after a crash.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "tests/journal/blocks.hpp"
#include "tests/journal/simulated_disk.hpp"

namespace agentgpu::test {
namespace {

using namespace journal;
using Files = SimulatedDisk::Files;

constexpr uint64_t kSalt = 0x0123'4567'89AB'CDEF;
constexpr const char* kOlder = "journal-0000000001";
constexpr const char* kNewer = "journal-0000000002";

std::string block(uint64_t sequence, const std::string& body, uint64_t salt = kSalt) {
  return std::string(bytes_of(make_block_header(salt, sequence, body))).append(body);
}

std::string mark(uint64_t sequence) { return block(sequence, ""); }

std::string file(uint64_t sequence, const Bodies& bodies) {
  std::string bytes(bytes_of(make_file_header(kSalt, sequence)));
  for (const std::string& body : bodies) bytes += block(sequence++, body);
  return bytes;
}

std::string flipped(std::string bytes, size_t offset, int bits = 1) {
  bytes.at(offset) = static_cast<char>(bytes.at(offset) ^ bits);
  return bytes;
}

// Also checks that a strict reader agrees, that nothing changes, and that a journal without damage goes on.
Reading recover(const Files& files) {
  SimulatedDisk disk(1, files);
  const Reading reading = read_all(disk);
  if (!reading.damage.empty()) {
    CHECK_THROWS_WITH_AS(reopen(disk), reading.damage.front().c_str(), Damage);
    CHECK(disk.files() == files);
    return reading;
  }
  Writer writer = reopen(disk);
  CHECK(!read_all(disk).torn_tail);
  append(writer, "more");
  Bodies expected = reading.bodies;
  expected.emplace_back("more");
  CHECK(read_all(disk).bodies == expected);
  return reading;
}

char verdict_of(const Reading& reading) {
  if (!reading.damage.empty()) return 'D';
  return reading.torn_tail ? 'T' : '.';
}

bool names_place(const Reading& reading, const char* name, size_t offset) {
  return reading.damage.size() == 1 &&
         reading.damage[0].starts_with(fmt::format("disk/{}, offset {}: ", name, offset));
}

TEST_CASE("every stop, with everything that can lie beyond it, gets its verdict") {
  struct Row {
    std::string bytes;
    uint64_t due;
    std::string_view verdicts;  // With nothing, a later header, the next file, and two other files.
  };
  const std::string whole = file(1, {"one", "two"});
  const std::vector<Row> rows = {{whole, 3, ".D.DD"},
                                 {whole + mark(3), 3, ".D.DD"},
                                 {whole + mark(3).substr(0, 9), 3, "TD.DD"},
                                 {whole + flipped(mark(3), 9), 3, "TD.DD"},
                                 {whole + mark(3) + "rest of a block", 3, "TDDDD"},
                                 {whole + flipped(block(3, "three"), 9), 3, "TDDDD"},
                                 {whole + flipped(block(3, "three"), 33), 3, "TDDDD"},
                                 {whole + block(3, "three").substr(0, 34), 3, "TDDDD"},
                                 {whole + block(3, "of another file", kSalt + 1), 3, "TDDDD"},
                                 {whole + std::string(4096, '\0'), 3, "TDDDD"},
                                 {file(3, {}), 3, "DDDDD"},
                                 {flipped(file(3, {"three"}), 65), 3, "DDDDD"}};
  for (const Row& row : rows) {
    const std::array<Files, 5> folders{Files{{kOlder, row.bytes}},
                                       {{kOlder, row.bytes + mark(row.due + 1)}},
                                       {{kOlder, row.bytes}, {kNewer, file(row.due, {"next"})}},
                                       {{kOlder, row.bytes}, {kNewer, file(row.due + 1, {"next"})}},
                                       {{kOlder, row.bytes}, {kNewer, file(row.due - 1, {"next"})}}};
    std::string verdicts;
    for (const Files& files : folders) verdicts += verdict_of(recover(files));
    INFO("row ", &row - rows.data(), " gives ", verdicts);
    CHECK(verdicts == row.verdicts);
  }
}

TEST_CASE("a flip of any byte is damage that names its block, and costs a salvage only that block") {
  const Bodies bodies{"a", std::string(70, 'b'), "ccc", "dddd", "eeeee"};
  const Files files{{kOlder, file(1, {bodies[0], bodies[1]})},
                    {kNewer, file(3, {bodies[2], bodies[3], bodies[4]}) + mark(6)}};
  const auto flip_each = [&](const char* name, size_t start, size_t bytes, const auto& check) {
    for (size_t offset = start; offset < start + bytes; ++offset) {
      for (const int bits : {0x01, 0x80, 0xFF}) {
        INFO(name, " at ", offset);
        Files changed = files;
        changed[name] = flipped(changed[name], offset, bits);
        check(recover(changed));
      }
    }
  };

  for (const char* name : {kOlder, kNewer}) {
    flip_each(name, 0, kFileHeaderBytes, [&](const Reading& reading) {
      CHECK(names_place(reading, name, 0));
      CHECK(reading.bodies == bodies);
    });
  }
  size_t start = 0;
  for (size_t i = 0; i < bodies.size(); start += kBlockHeaderBytes + bodies[i++].size()) {
    if (i == 0 || i == 2) start = kFileHeaderBytes;
    const char* name = i < 2 ? kOlder : kNewer;
    Bodies others = bodies;
    std::erase(others, bodies[i]);
    flip_each(name, start, kBlockHeaderBytes + bodies[i].size(), [&](const Reading& reading) {
      CHECK(names_place(reading, name, start));
      CHECK(reading.bodies == others);
    });
  }
  flip_each(kNewer, start, kBlockHeaderBytes, [&](const Reading& reading) {  // The mark holds nothing.
    CHECK(verdict_of(reading) == 'T');
    CHECK(reading.bodies == bodies);
  });
}

TEST_CASE("any truncation of the newest file after its first block is a torn tail, and any other is damage") {
  const std::string older = file(1, {"a", "bb"});
  const std::string newer = file(3, {"ccc", "dddd", "eeeee"}) + mark(6);
  for (size_t size = 0; size < older.size(); ++size)
    CHECK(verdict_of(recover({{kOlder, older.substr(0, size)}, {kNewer, newer}})) == 'D');

  const std::array<size_t, 3> ends{67, 103, 140};
  for (size_t size = 0; size < newer.size(); ++size) {
    CAPTURE(size);
    const Reading reading = recover({{kOlder, older}, {kNewer, newer.substr(0, size)}});
    const size_t whole = std::ranges::upper_bound(ends, size) - ends.begin();
    CHECK(reading.bodies.size() == 2 + whole);
    REQUIRE(verdict_of(reading) == (whole == 0 ? 'D' : size == ends.at(whole - 1) ? '.' : 'T'));
    if (!reading.torn_tail) continue;
    CHECK(reading.torn_tail->offset == ends.at(whole - 1));
    CHECK(reading.torn_tail->bytes == size - ends.at(whole - 1));
  }
}

TEST_CASE("damage says what is wrong") {
  const auto cause = [](const Files& files) { return recover(files).damage.at(0); };
  CHECK(cause({{kOlder, flipped(file(1, {"a", "b"}), 97) + mark(3)}}) ==
        "disk/journal-0000000001, offset 65: block 2 fails its checksum, and more was written after it");
  CHECK(cause({{kOlder, file(1, {"a"})}, {kNewer, file(4, {"d"})}}) ==
        "disk/journal-0000000001, offset 65: block 2 is missing, and journal-0000000002 begins with block 4");
  CHECK(cause({{kOlder, file(1, {"abc"}).substr(0, 65)}}) ==
        "disk/journal-0000000001, offset 32: the file's first block is cut short");
}

TEST_CASE("blocks that are repeated, swapped or out of place are damage") {
  const std::string first = file(1, {"a"});
  CHECK(verdict_of(recover({{kOlder, first + block(1, "a") + block(2, "b")}})) == 'D');
  CHECK(verdict_of(recover({{kOlder, first + block(3, "c") + block(2, "b")}})) == 'D');
  CHECK(verdict_of(recover({{kOlder, first + "x" + block(2, "b")}})) == 'D');
}

TEST_CASE("a body that imitates blocks neither makes a torn tail damage nor misleads a salvage") {
  const std::string forged = block(9, "forged", kSalt + 1);
  CHECK(verdict_of(recover({{kOlder, flipped(file(1, {"a", forged}), 70)}})) == 'T');

  std::string bytes = file(1, {forged, "second", "third"});
  std::fill_n(bytes.begin(), kFileHeaderBytes + kBlockHeaderBytes, '\0');
  CHECK(recover({{kOlder, bytes}}).bodies == Bodies{"second", "third"});
}

TEST_CASE("a newer format is refused by its number, and not taken for damage") {
  SimulatedDisk disk(1, {{kOlder, std::string(bytes_of(make_file_header(kSalt, 1, 4)))}});
  CHECK_THROWS_WITH(
      read_all(disk),
      "disk/journal-0000000001 has journal format version 4; this agentgpu reads up to version 3");
}

TEST_CASE("only the names of journal files are read") {
  SimulatedDisk disk(1, {{"clients", ""},
                         {"journal-", "x"},
                         {"journal-1", "x"},
                         {"journal-0000000001.bak", "x"},
                         {temporary_name(kOlder), "x"}});
  CHECK(Reader(disk).is_empty());
  Writer writer = reopen(disk);
  begin_file(writer, "a");
  CHECK(read_all(disk).bodies == Bodies{"a"});
}

TEST_CASE("the writer refuses what would spoil the journal") {
  SimulatedDisk disk(1, {{kOlder, flipped(file(1, {"a", "b"}), 64)}});
  Reader past_damage(disk, [](const Damage&) {});
  read_rest(past_damage);
  CHECK_THROWS_AS(Writer(disk, past_damage), std::logic_error);

  SimulatedDisk sound(1, {{kOlder, file(1, {"a"})}});
  CHECK_THROWS_AS(Writer(sound, Reader(sound)), std::logic_error);
  Writer writer = reopen(sound);
  CHECK_THROWS_AS(append(writer, ""), std::logic_error);
}

// Bodies begin with their number, so that what is read can be compared with what was written.
class Appender {
 public:
  explicit Appender(uint64_t seed) : rng_(seed), disk_(seed) {}

  void live_and_crash() {
    disk_.arm(static_cast<Fault>(rng_.below(4)), rng_.below(rng_.one_of({8, 60})));
    try {
      Writer writer = recover_and_check();
      while (true) act(writer);
    } catch (const Crash&) {
      disk_.restart();
    } catch (const DiskError&) {
      disk_.restart();
    }
  }

 private:
  Writer recover_and_check() {
    Reader reader(disk_);
    const Bodies bodies = read_rest(reader);
    const size_t first = bodies.empty() ? 0 : std::stoul(bodies.front());
    REQUIRE(first <= needed_from_);
    REQUIRE(first + bodies.size() >= acknowledged_);
    REQUIRE(first + bodies.size() <= written_.size());
    REQUIRE(std::equal(bodies.begin(), bodies.end(), written_.begin() + first));
    Writer writer(disk_, reader);
    written_.resize(acknowledged_ = first + bodies.size());
    return writer;
  }

  void act(Writer& writer) {
    written_.push_back(fmt::format("{} ", written_.size()));
    for (size_t left = rng_.below(rng_.one_of({20, 2000})); left > 0; --left)
      written_.back() += static_cast<char>(rng_.bits());
    const bool begins_file = writer.files().empty() || rng_.percent(10);
    (begins_file ? begin_file : append)(writer, written_.back());
    acknowledged_ = written_.size();
    if (rng_.percent(50)) writer.mark_end();
    if (begins_file && rng_.percent(70)) {
      needed_from_ = written_.size() - 1;
      writer.remove_older_files();
    }
  }

  oracle::Rng rng_;
  SimulatedDisk disk_;
  Bodies written_;
  size_t acknowledged_ = 0;
  size_t needed_from_ = 0;
};

TEST_CASE("no crash loses a block that was reported on disk, or leaves damage") {
  for (uint64_t seed = 1; seed <= 200; ++seed) {
    CAPTURE(seed);
    Appender appender(seed);
    for (int life = 0; life < 40; ++life) REQUIRE_NOTHROW(appender.live_and_crash());
  }
}

}  // namespace
}  // namespace agentgpu::test
