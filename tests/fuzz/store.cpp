// Whatever frames the writers of one namespace send, they stay within their quota and their share of work,
// and neither see nor change another namespace's payloads and runs.
#include <algorithm>
#include <array>

#include "shm/protocol.hpp"
#include "store/housekeeping.hpp"
#include "store/run_index.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/store/fixture.hpp"

namespace agentgpu::fuzz {
namespace {

using Kind = shm::Operation;

// A step is a byte for one of these, a byte for the writer, and then what the comment says.
enum Move : uint8_t {
  kOperation,  // Adds one to the writer's frame: a byte each for kind, flags, key, name, data and number.
  kBytes,      // Adds a text.
  kSend,       // A byte: whether it resumes, and how far its numbers go back.
  kEnd,
  kWait,  // A byte of seconds, and housekeeping.
  kRestart,
  kMoves
};

constexpr int kStepsMax = 100;
constexpr int64_t kPiece = shm::kPieceBytes;
constexpr int64_t kQuotaBytes = 7 * kPiece;
constexpr int64_t kShareBytesMax = int64_t{4} * shm::kFrameBytesMax;
constexpr std::string_view kSecret = "what only the honest namespace has";

// Few, so that operations meet. The honest namespace has the same.
constexpr std::array<std::string_view, 4> kTexts{"a", "b", "c", ""};
constexpr std::array<int64_t, 8> kSizes{0, 1, 2, sizeof(shm::RunEnd), 5000, kPiece - 1, kPiece, kPiece + 1};
constexpr std::array<int64_t, 8> kNumbers{0, 1, 5000, kPiece, kPiece + 1, 6 * kPiece, INT64_MAX, -1};

struct Hostile {
  store::Writer writer;
  std::string operations = {};
  uint64_t next = 0;
};

class ScriptRunner {
 public:
  ScriptRunner(std::string_view script, test::Host& host)
      : script_(script), knows_secret_(script.find(kSecret) != std::string_view::npos), host_(host) {}

  void run() {
    test::Handle honest(host_, {.space = "honest", .client_id = 1, .id = 1});
    honest.carry_out({{AGENTGPU_PUT, "a", "a", std::string(kSecret)},
                      {AGENTGPU_CHARGE, "b", "a", "c", 77},
                      {AGENTGPU_BEGIN_RUN, "a", "a"},
                      {AGENTGPU_END_RUN, "a", "a", std::string(sizeof(shm::RunEnd), '\0').append(kSecret)}});
    const std::vector<test::Request> look{{AGENTGPU_GET_ALL, "a"},
                                          {AGENTGPU_GET_ALL, "b"},
                                          {AGENTGPU_GET_ALL, "c"},
                                          {AGENTGPU_LIST_RUNS, ""},
                                          {AGENTGPU_CHARGE, "a", "", "c", 0}};
    const test::Answers seen = honest.carry_out(look);
    const int64_t honest_bytes = host_.bytes_of("honest");

    for (int i = 0; i < kStepsMax && !script_.is_over(); ++i) {
      const auto move = static_cast<Move>(byte() % kMoves);
      step(move, hostiles_[byte() % hostiles_.size()]);
    }
    require(honest_bytes + host_.bytes_of("hostile") == host_.bytes_in_tables(),
            "the counts are the tables'");
    store::check_run_index(host_.store().reading());
    forget_everything();
    require(host_.bytes_of("hostile") == 0 && host_.bytes_in_tables() == honest_bytes,
            "nothing is left behind");
    require(honest.carry_out(look) == seen, "another namespace's payloads don't change");
  }

 private:
  uint8_t byte() { return script_.take<uint8_t>(); }
  auto pick(const auto& choices) { return choices[byte() % choices.size()]; }

  void step(Move move, Hostile& hostile) {
    switch (move) {
      case kOperation: return add(hostile, take_operation());
      case kBytes: return add(hostile, script_.take_text());
      case kSend: return send(hostile, byte());
      case kEnd: return host_.end(hostile.writer);
      case kWait:
        host_.now_ms += int64_t{byte()} * 1000;
        store::Housekeeping(host_.store(), [] {}).purge_now(host_.now_ms);
        return host_.store().commit();
      default:
        if (host_.store().is_durable()) host_.restart();
    }
  }

  std::string take_operation() {
    const auto kind = static_cast<Kind>(byte() % 16);
    const uint8_t flags = byte();
    const std::string_view key = pick(kTexts);
    const std::string_view name = pick(kTexts);
    const bool is_of_runs = kind >= Kind::kBeginRun && kind <= Kind::kSumRuns && flags < 128;
    const std::string data =
        is_of_runs ? run_data(kind, byte()) : std::string(std::min(pick(kSizes), data_bytes_left_), 'c');
    data_bytes_left_ -= std::min(std::ssize(data), data_bytes_left_);
    return test::raw_operation(kind, flags, key, name, data, pick(kNumbers));
  }

  // Well formed, which random bytes would hardly be. The bits choose a turn, labels and a filter.
  static std::string run_data(Kind kind, uint8_t bits) {
    const auto text = [bits](int shift) {
      return std::string(kTexts[(bits >> shift) % kTexts.size()]) + '\0';
    };
    const std::string labels = bits < 64 ? "" : text(2) + text(4) + text(4) + text(6);
    if (kind == Kind::kBeginRun) return std::string(shm::as_body(shm::RunStart{bits % 3})) + labels;
    if (kind == Kind::kEndRun)
      return std::string(shm::as_body(shm::RunEnd{bits % 3, bits, {INT64_MAX, bits, 0, 1, 0.5}})) + text(2);
    return std::string(shm::as_body(shm::RunFilter{0, 0, 0, bits % 7 == 6 ? 1 : 0})) + text(0) + text(2) +
           labels;
  }

  // The daemon hangs up on a longer frame before the store sees it.
  static void add(Hostile& hostile, std::string_view bytes) {
    if (hostile.operations.size() + bytes.size() <= shm::kFrameBytesMax) hostile.operations += bytes;
  }

  void send(Hostile& hostile, uint8_t how) {
    const uint64_t first = hostile.next - how / 2;
    const std::string frame = test::raw_frame(first, std::exchange(hostile.operations, {}), how % 2 != 0);
    const int64_t bytes_before = host_.bytes_of("hostile");
    const int64_t work_before = host_.store().work();
    try {
      const std::string reply = host_.carry_out(hostile.writer, frame);
      require(host_.store().work() - work_before + std::ssize(reply) < kShareBytesMax,
              "a frame has its share");
      hostile.next = first + check(reply);
    } catch (const store::BadFrame&) {
      require(host_.store().work() == work_before && host_.bytes_of("hostile") == bytes_before,
              "a bad frame does nothing");
      host_.end(hostile.writer);
    }
    require(host_.bytes_of("hostile") <= kQuotaBytes, "the quota holds");
    host_.store().commit();
  }

  // Returns how many operations are done.
  [[nodiscard]] uint32_t check(std::string_view reply) const {
    require(knows_secret_ || reply.find(kSecret) == std::string_view::npos,
            "another namespace's payloads are not seen");
    shm::Unpacker rest(reply);
    const auto head = rest.take<shm::ReplyHead>();
    require(sizeof head + head.bytes == reply.size(), "a reply has its size");
    while (!rest.is_empty()) {
      const auto answer = rest.take<shm::AnswerHead>();
      rest.take(answer.name_bytes + answer.data_bytes);
      require(!rest.is_short() && answer.operation <= head.done &&
                  answer.finding <= shm::Finding::kStartOver && answer.number >= 0,
              "a reply is made of answers");
    }
    return head.done;
  }

  void forget_everything() {
    for (const Hostile& hostile : hostiles_) host_.end(hostile.writer);
    store::Store& store = host_.store();
    const store::Id space = store.space("hostile");
    store.writing().run("UPDATE keys SET expires_ms = 1 WHERE space = ?", space);
    while (store.expire(INT64_MAX)) {
    }
    host_.collect_garbage();
  }

  Script script_;
  int64_t data_bytes_left_ = 2 * kQuotaBytes;  // More would only make a run slow.
  bool knows_secret_;
  test::Host& host_;
  // The first has the honest writer's ids.
  std::array<Hostile, 2> hostiles_{Hostile{{"hostile", kQuotaBytes, 1, 1}},
                                   Hostile{{"hostile", kQuotaBytes, 1, 2}}};
};

std::string step(Move move, char writer, std::initializer_list<char> rest = {}) {
  return std::string{static_cast<char>(move), writer}.append(rest);
}

// The last four are places in the tables above.
std::string operation(char writer, Kind kind, char flags, char key, char name, char size, char number) {
  return step(kOperation, writer, {static_cast<char>(kind), flags, key, name, size, number});
}

}  // namespace

// The first byte says whether there is a folder: seldom, since a real disk is slow.
void run(std::string_view input) {
  if (input.empty()) return;
  std::optional<test::TemporaryFolder> folder;
  test::Host host = input[0] % 8 == 1 ? test::Host(folder.emplace()) : test::Host();
  ScriptRunner(input.substr(1), host).run();
}

std::vector<std::string> seeds() {
  namespace flag = shm::operation_flag;
  const auto send = [](char writer, char how = 0) { return step(kSend, writer, {how}); };
  std::string large;
  for (int i = 0; i < 6; ++i)
    large += operation(0, Kind::kPiece, i == 0 ? flag::kFirstPiece : 0, 3, 3, 6, 5) + send(0);
  const std::string last = operation(0, Kind::kPut, flag::kInPieces, 0, 0, 0, 5) + send(0);
  const std::string read = operation(1, Kind::kGetAll, 0, 0, 0, 0, 0);
  const std::string small =
      operation(0, Kind::kBeginRun, 0, 0, 1, 0, 0) + operation(0, Kind::kAdd, 0, 0, 0, 4, 0) +
      operation(0, Kind::kCharge, 0, 1, 0, 1, 2) + operation(0, Kind::kEndRun, 0, 0, 2, 3, 0) +
      operation(0, Kind::kExpire, 0, 1, 0, 0, 2);
  const std::string queries = operation(1, Kind::kListRuns, 0, 3, 3, 15, 0) +
                              operation(1, Kind::kSumRuns, 0, 3, 0, 15, 1) +
                              operation(1, Kind::kTouch, 0, 0, 0, 0, 0) +
                              operation(1, Kind::kForgetIdle, 0, 3, 3, 0, 1) + send(1) + send(1);
  const std::string forget = operation(0, Kind::kForget, flag::kPurge, 0, 0, 0, 2) + send(0);
  return {'\0' + small + send(0) + operation(0, Kind::kBeginRun, flag::kIfStored, 1, 1, 99, 0) + send(0) +
              queries + step(kWait, 0, {9}),
          '\0' + small + send(0) + read + send(1) + forget + step(kWait, 0, {9}),
          '\0' + large + last + read + send(1) + forget + read + send(1, 1) + step(kEnd, 0),
          '\1' + small + send(0) + step(kRestart, 0) + small + send(0, 10) + large + step(kRestart, 0) +
              last + step(kBytes, 1) + Script::text(test::raw_operation(Kind::kGet, 0, "a", "a", "", 0)) +
              send(1)};
}

}  // namespace agentgpu::fuzz
