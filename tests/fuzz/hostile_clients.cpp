#include "tests/fuzz/hostile_clients.hpp"

#include <algorithm>
#include <array>

#include "program/compile.hpp"
#include "tests/fuzz/programs.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/fuzz/world.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::fuzz {
namespace {

using shm::InputKind;
using shm::InputSlot;

// A step is a byte for one of these, a byte for the client, and then what the comment says.
enum Move : uint8_t {
  kInput,     // A `InputSpec`.
  kSlot,      // Any 64 bytes.
  kFlood,     // How many inputs, and a `InputSpec` whose key and index count up.
  kScribble,  // Which word of the segment's, and 32 bits to add to it.
  kRead,
  kRun,
  kWait,  // In units of 16 ms, squared.
  kReplace,
  kLoad,
  kRestart,
  kMoves
};

constexpr uint32_t kHostileClients = 3;
constexpr int kStepsMax = 100;
constexpr int kRestartsMax = 2;
constexpr std::array kNames{"survey", "plan", "verdict", "stop", "panel", "judges", "approved", "counter"};
enum NameIndex : uint8_t { kProgram, kPlan, kVerdict, kStop, kPanel, kJudges, kApproved };

// An input in a few bytes, well framed, so that most mutations get as far as a session.
struct InputSpec {
  InputKind kind;
  uint8_t name = 0;  // In kNames, as is `value_name`.
  uint8_t key = 0;
  uint8_t call = 0;
  uint8_t index = 0;
  uint8_t flags = 0;
  uint8_t run_or_seq = 0;
  uint8_t value_count = 0;  // Only the lowest bit.
  uint8_t value_name = 0;
  uint8_t value = 0;
};

const program::Program& survey() {
  static const program::Program compiled = program::compile(kSurvey, "survey");
  return compiled;
}
const program::Program& counter() {
  static const program::Program compiled = program::compile(test::kCounter, "counter");
  return compiled;
}

constexpr int64_t kDeadlineMs = 20;

shm::Policy policy_of(shm::Policy::Kind kind) {
  return kind == shm::Policy::Kind::kEager ? shm::kDefaultPolicy
                                           : shm::Policy{kind, 2, 5, kDeadlineMs * device::kNsPerMs};
}

// It uses the keys that the hostile clients use most.
class Honest {
 public:
  explicit Honest(World& world) : world_(world) {
    const core::Space space = world.runtime().space("honest");
    world.runtime().load(space, counter(), test::kCounter);
    channel_ = world.connect_with_channel(space).channel.get();
    ask(AGENTGPU_OPEN, 0, "counter");
  }

  void run_and_check() {
    const agentgpu_value one{channel_->find_name("a"), 1};
    require(ask(AGENTGPU_EVENT, 0, "add", &one).values[0] == ++total_, "the honest total is right");
    has_second_ = !has_second_;
    ask(has_second_ ? AGENTGPU_OPEN : AGENTGPU_CLOSE, 1, has_second_ ? "counter" : "");
  }

 private:
  agentgpu_decision ask(uint8_t kind, uint64_t key, const char* name, const agentgpu_value* value = nullptr) {
    agentgpu_input input{};
    input.kind = kind;
    input.session = {key, 0};
    input.name = channel_->find_name(name);
    input.values = value;
    input.value_count = value != nullptr ? 1 : 0;
    channel_->submit({&input, 1});
    world_.run();
    if (!channel_->has_unread_decisions() && world_.runtime().engine().policy().has_deadline())
      world_.wait(kDeadlineMs);
    std::array<agentgpu_decision, 2> decisions{};
    require(channel_->poll(decisions) == 1, "the honest client gets one decision for an input");
    require(decisions[0].status == AGENTGPU_APPLIED, "the honest client's input is applied");
    return decisions[0];
  }

  World& world_;
  client::Channel* channel_;
  int64_t total_ = 0;
  bool has_second_ = false;
};

class ScriptRunner {
 public:
  ScriptRunner(std::string_view script, test::SimulatedDisk* disk, shm::Policy::Kind policy)
      : script_(script),
        restarts_left_(disk != nullptr ? kRestartsMax : 0),
        world_(disk, policy_of(policy)),
        honest_(world_) {
    world_.runtime().load(space_, survey(), kSurvey);
    for (Hostile& hostile : hostiles_) hostile.client = &world_.connect(space_);
    client::Channel names(hostiles_[0].client->segments, world_.runtime().catalog(space_));
    std::ranges::transform(kNames, names_.begin(), [&](const char* text) { return names.find_name(text); });
  }

  void run() {
    for (int i = 0; i < kStepsMax && !script_.is_over(); ++i) {
      const auto move = static_cast<Move>(byte() % kMoves);
      step(move, hostiles_[byte() % kHostileClients]);
    }
    honest_.run_and_check();
    restart();
    for (Hostile& hostile : hostiles_) read(hostile);
  }

 private:
  struct Hostile {
    World::Client* client = nullptr;
    bool has_scribbled = false;  // Its decisions may then be anything.

    [[nodiscard]] shm::Segment& segment() const { return client->segments[0]; }
    // Its time is as late as can be, unless the slot's last word says otherwise.
    void push(const InputSlot& slot) const {
      segment().submitted_ns[segment().inputs.tail % limits::kInputSlots] =
          static_cast<int64_t>(device::kNever - slot.words.back());
      segment().inputs.at(segment().inputs.tail++) = slot;
    }
  };

  uint8_t byte() { return script_.take<uint8_t>(); }

  void step(Move move, Hostile& hostile) {
    switch (move) {
      case kInput: return write(hostile, script_.take<InputSpec>());
      case kSlot: return hostile.push(script_.take<InputSlot>());
      case kFlood: return flood(hostile);
      case kScribble: return scribble(hostile);
      case kRead: return read(hostile);
      case kRun: return honest_.run_and_check();
      case kWait: return wait(byte());
      case kReplace: hostile.has_scribbled = false; return world_.replace(*hostile.client);
      case kLoad: world_.runtime().load(space_, counter(), test::kCounter); return;
      default: return restart();
    }
  }

  void write(const Hostile& hostile, const InputSpec& spec) {
    InputSlot slot{.kind = spec.kind,
                   .slots = 1,
                   .flags = spec.flags,
                   .value_count = static_cast<uint8_t>(spec.value_count & 1),
                   .name = spec.name == UINT8_MAX ? shm::Name{0} : names_[spec.name % names_.size()],
                   .index = spec.index,
                   .words = {spec.key, 0, uint64_t{spec.call} << 32}};
    uint32_t words = InputSlot::kFixedWords;
    if ((spec.flags & shm::input_flag::kHasRun) != 0) slot.words[words++] = spec.run_or_seq;
    if ((spec.flags & shm::input_flag::kHasSeq) != 0) slot.words[words++] = spec.run_or_seq;
    if (slot.value_count > 0)
      slot.words[words++] = spec.value << 16 | names_[spec.value_name % names_.size()];
    if (spec.kind == InputKind::kOpen) words += (spec.index + 7) / 8;
    slot.slots = static_cast<uint8_t>((words + InputSlot::kWords - 1) / InputSlot::kWords);
    if (spec.kind == InputKind::kInspect) slot.slots = shm::kInspectSlots;
    hostile.push(slot);
    slot.kind = InputKind::kContinuation;
    for (const uint8_t slots = std::exchange(slot.slots, 1); slot.slots < slots; ++slot.slots)
      hostile.push(slot);
  }

  void flood(const Hostile& hostile) {
    const uint32_t count = byte();
    auto spec = script_.take<InputSpec>();
    uint8_t& counted = spec.call != 0 ? spec.index : spec.key;
    for (uint32_t i = 0; i < count; ++i, ++counted) write(hostile, spec);
  }

  void scribble(Hostile& hostile) {
    shm::Segment& s = hostile.segment();
    const std::array words{&s.inputs.tail, &s.inputs.head, &s.decisions.tail, &s.decisions.head,
                           &s.parked,      &s.closure,     &s.sleeps};
    uint32_t& word = *words[byte() % words.size()];
    word += script_.take<uint32_t>();
    hostile.has_scribbled = true;
  }

  void read(const Hostile& hostile) {
    auto& ring = hostile.segment().decisions;
    if (hostile.has_scribbled) ring.head = ring.tail;
    const shm::Catalog& catalog = world_.runtime().catalog(space_);
    for (shm::DecisionHead head; ring.head != ring.tail; ring.head += head.slots) {
      std::memcpy(&head, &ring.at(ring.head), sizeof head);
      require(head.slots >= 1 && head.slots <= ring.tail - ring.head, "a decision is published whole");
      require(head.state == shm::kNoState || catalog.states.at(head.state).name != 0,
              "a decision's state is of the client's own namespace");
    }
  }

  void wait(int64_t units) { world_.wait(16 * units * units); }

  void restart() {
    if (restarts_left_-- <= 0) return;
    world_.restart();
    honest_.run_and_check();
  }

  Script script_;
  int restarts_left_;
  World world_;
  Honest honest_;
  core::Space space_ = world_.runtime().space("hostile");
  std::array<Hostile, kHostileClients> hostiles_;
  std::array<shm::Name, kNames.size()> names_{};
};

std::string step(Move move, char hostile = 0) { return {static_cast<char>(move), hostile}; }
std::string input(char hostile, const InputSpec& spec) { return step(kInput, hostile) + bytes_of(spec); }
std::string flood(char count, const InputSpec& spec) { return step(kFlood) + count + bytes_of(spec); }

}  // namespace

void run_hostile_clients(std::string_view script, test::SimulatedDisk* disk, shm::Policy::Kind policy) {
  ScriptRunner(script, disk, policy).run();
}

std::vector<std::string> hostile_scripts() {
  constexpr uint8_t kNoName = UINT8_MAX;
  const InputSpec open{.kind = InputKind::kOpen, .name = kProgram, .index = 40};
  const InputSpec plan{
      .kind = InputKind::kEvent, .name = kPlan, .value_count = 1, .value_name = kJudges, .value = 5};
  const InputSpec serve{.kind = InputKind::kServe, .name = kPanel, .index = 2};
  const InputSpec verdict{.kind = InputKind::kEvent, .name = kVerdict, .call = 2};
  const InputSpec list{.kind = InputKind::kList, .name = kNoName};
  const std::string run = step(kRun);
  const std::string handed_out = input(0, open) + input(0, plan) + input(1, serve) + input(2, serve) + run;
  return {
      input(2, {InputKind::kWatch, kNoName}) + handed_out + input(1, verdict) + run + step(kReplace, 2) +
          run + step(kRead, 1) + input(1, list),
      handed_out + step(kRestart) + step(kWait) + '\3' + step(kReplace) +
          input(1, {InputKind::kResume, kNoName}) + input(1, {InputKind::kInspect, kNoName}) + run +
          input(1, {InputKind::kClose, kNoName}),
      flood(30, open) + flood(9, plan) + input(1, serve) + run + flood(4, {InputKind::kEvent, kStop}) + run +
          step(kRead) + step(kLoad) + flood(20, plan) + run + step(kWait) + '\11' + input(2, list),
      flood(9, open) + run + input(0, plan) + flood(3, {InputKind::kInspect, kNoName, 3}) + step(kWait) +
          '\0' + step(kRestart) + input(1, plan) + step(kWait) + '\0' + step(kReplace, 1) + input(0, plan) +
          run,
      handed_out + step(kSlot) + bytes_of(InputSlot{InputKind::kEvent, 1, 0, 0, 1, 0, {}}) + run +
          step(kScribble, 1) + '\0' + bytes_of(uint32_t{5000}) + run + step(kRestart),
  };
}

}  // namespace agentgpu::fuzz
