// The channel's inputs: what makes one valid, and how it is written into slots.
#include <algorithm>
#include <bit>

#include "client/channel.hpp"
#include "client/key.hpp"

namespace agentgpu::client {
namespace {

using shm::InputKind;
using shm::InputSlot;

constexpr uint8_t kKnownFlags =
    AGENTGPU_KEEP | AGENTGPU_HAS_SEQ | AGENTGPU_IF_OWNERLESS | AGENTGPU_CHILD | AGENTGPU_TELL_CLOSE;

constexpr shm::NamedValue value_at(const agentgpu_input& input, uint32_t i) {
  return {input.values[i].name, input.values[i].value};
}

constexpr bool starts_pair(const agentgpu_input& input, uint32_t i) {
  return i + 1 < input.value_count && shm::fits_pair_word(value_at(input, i), value_at(input, i + 1));
}

// Gives `put` the words of the input's values.
template <typename Put>
[[gnu::always_inline]] inline void encode_values(const agentgpu_input& input, Put put) {
  for (uint32_t i = 0; i < input.value_count; ++i) {
    const shm::NamedValue named = value_at(input, i);
    if (starts_pair(input, i)) {
      put(shm::pair_word(named, value_at(input, ++i)));
    } else if (shm::fits_plain_word(named.value)) {
      put(shm::plain_word(named));
    } else {
      put(shm::kWideValue | named.name);
      put(named.value);
    }
  }
}

uint32_t words_for(const agentgpu_input& input) {
  uint32_t words = InputSlot::kFixedWords;
  words += input.run != 0 ? 1 : 0;
  words += (input.flags & AGENTGPU_HAS_SEQ) != 0 ? 1 : 0;
  encode_values(input, [&](uint64_t) { ++words; });
  return words;
}

constexpr uint32_t slots_for(uint32_t words) { return (words + InputSlot::kWords - 1) / InputSlot::kWords; }

uint64_t word_of(std::string_view text, size_t first_byte) {
  std::array<char, sizeof(uint64_t)> bytes{};
  text.copy(bytes.data(), bytes.size(), first_byte);
  return std::bit_cast<uint64_t>(bytes);
}

[[gnu::always_inline]] inline void write_head(InputSlot& slot, const agentgpu_input& input, uint32_t slots,
                                              uint32_t index) {
  slot.kind = static_cast<InputKind>(input.kind);
  slot.slots = static_cast<uint8_t>(slots);
  slot.flags = input.flags | (input.run != 0 ? shm::input_flag::kHasRun : 0);
  slot.value_count = static_cast<uint8_t>(input.value_count);
  slot.name = input.name;
  slot.index = static_cast<uint16_t>(std::min<uint32_t>(index, UINT16_MAX));
  slot.words[0] = input.session.low;
  slot.words[1] = input.session.high;
  slot.words[2] = uint64_t{input.call} << 32 | input.tag;
}

// The common input: one slot, checked as it is written. Returns false for any other.
[[gnu::always_inline]] inline bool write_short_event(InputSlot& slot, const agentgpu_input& input) {
  const uint32_t count = input.value_count;
  if (input.kind != AGENTGPU_EVENT || input.key_bytes != 0 || (input.flags & ~AGENTGPU_HAS_SEQ) != 0 ||
      (input.values == nullptr && count > 0))
    return false;
  write_head(slot, input, 1, input.index);
  slot.words[InputSlot::kFixedWords] = input.run;
  uint32_t word = InputSlot::kFixedWords + (input.run != 0 ? 1 : 0);
  if (input.flags != 0) slot.words[word++] = input.seq;
  static_assert(2 * (InputSlot::kWords - InputSlot::kFixedWords) <= limits::kFields, "what fits is allowed");
  for (uint32_t i = 0; i < count; ++i, ++word) {
    const shm::NamedValue named = value_at(input, i);
    if (word == InputSlot::kWords || named.name >= limits::kNames) return false;
    if (starts_pair(input, i)) {
      slot.words[word] = shm::pair_word(named, value_at(input, ++i));
    } else {
      if (!shm::fits_plain_word(named.value)) return false;
      slot.words[word] = shm::plain_word(named);
    }
  }
  return true;
}

const char* problem_with_key_of(const agentgpu_input& input) {
  if (input.kind != AGENTGPU_OPEN) return "only an open can have a key";
  if (input.key == nullptr) return "the input has key_bytes but no key";
  const std::string_view key(input.key, input.key_bytes);
  if (const char* problem = problem_with_key(key)) return problem;
  const agentgpu_session hash = hash_key(key);
  const bool matches = hash.low == input.session.low && hash.high == input.session.high;
  return matches ? nullptr : "the input's key is not that of its session";
}

const char* problem_with_serve(const agentgpu_input& input) {
  static_assert(limits::kCapacity == 65535, "the message names the limit");
  if (input.index > limits::kCapacity) return "a worker's capacity is at most 65535";
  const bool names_session = (input.session.low | input.session.high | input.run) != 0;
  return names_session ? "a serve names no session and no run" : nullptr;
}

// All that can be wrong with an event that has no key.
[[gnu::always_inline]] inline const char* problem_with_content(const agentgpu_input& input) {
  if ((input.flags & ~kKnownFlags) != 0) return "the input has an unknown flag";
  if (input.value_count == 0) return nullptr;
  static_assert(limits::kVars == 96 && limits::kFields == 8, "the messages name the limits");
  if (input.kind > AGENTGPU_EVENT) return "only an open or an event can have values";
  if (input.kind == AGENTGPU_EVENT && input.value_count > limits::kFields)
    return "an event has at most 8 fields";
  if (input.value_count > limits::kVars) return "an open sets at most 96 vars";
  if (input.values == nullptr) return "the input has a value_count but no values";
  uint32_t names = 0;
  for (uint32_t i = 0; i < input.value_count; ++i) names |= input.values[i].name;
  return names < limits::kNames ? nullptr : "a value's name is not from agentgpu_find_name";
}

}  // namespace

const char* problem_with(const agentgpu_input& input) {
  const bool is_owners = input.kind == AGENTGPU_DISOWN || input.kind == AGENTGPU_IDLE;
  if (!is_owners && (input.kind < AGENTGPU_OPEN || input.kind > AGENTGPU_SERVE))
    return "the input has no valid kind";
  if (const char* problem = problem_with_content(input)) return problem;
  if (input.key != nullptr || input.key_bytes != 0) return problem_with_key_of(input);
  return input.kind == AGENTGPU_SERVE ? problem_with_serve(input) : nullptr;
}

size_t Channel::submit(std::span<const agentgpu_input> inputs) {
  if (shards_ > 1) [[unlikely]]
    return scatter(inputs);
  Rings& rings = rings_[0];
  const uint32_t first = rings.input_tail;
  size_t count = 0;
  while (count < inputs.size()) {
    count += write_short_events(rings, inputs.subspan(count));
    if (count == inputs.size() || !write_other(rings, inputs[count])) break;
    ++count;
  }
  if (count > 0) finish_inputs(rings, first);
  return count;
}

[[gnu::noinline]] size_t Channel::scatter(std::span<const agentgpu_input> inputs) {
  std::array<uint32_t, limits::kShards> firsts;
  std::ranges::transform(all_rings(), firsts.begin(), &Rings::input_tail);
  size_t count = 0;
  for (const agentgpu_input& input : inputs) {
    const auto write_to = [&](Rings& rings) { return write_other(rings, input); };
    const bool is_in =
        input.kind == AGENTGPU_SERVE
            ? have_room(1) && std::ranges::all_of(all_rings(), write_to)
            : write(rings_[shm::shard_of({input.session.low, input.session.high}, shards_)], input);
    if (!is_in) break;
    ++count;
  }
  for (uint32_t shard = 0; shard < shards_; ++shard) {
    if (rings_[shard].input_tail != firsts[shard]) finish_inputs(rings_[shard], firsts[shard]);
  }
  return count;
}

bool Channel::have_room(uint32_t slots) {
  return std::ranges::all_of(all_rings(), [slots](Rings& rings) { return rings.has_room(slots); });
}

[[gnu::always_inline]] inline void Channel::finish_inputs(Rings& rings, uint32_t first) const {
  shm::Segment& segment = *rings.segment;
  if (segment.wants_times != 0) stamp_inputs(segment, first, rings.input_tail);
  const uint32_t wanted = shm::load(segment.sample_wanted, std::memory_order_relaxed);  // Guards nothing.
  if (wanted != rings.sampled) rings.stamp_sample(wanted);
  rings.publish_inputs();
}

[[gnu::always_inline]] inline bool Channel::write(Rings& rings, const agentgpu_input& input) {
  return write_short_events(rings, {&input, 1}) == 1 || write_other(rings, input);
}

[[gnu::always_inline]] inline size_t Channel::write_short_events(Rings& rings,
                                                                 std::span<const agentgpu_input> inputs) {
  auto& ring = rings.segment->inputs;
  const uint32_t first = rings.input_tail;
  // By the head as it was last seen. `write_other` looks again.
  const size_t room = limits::kInputSlots - (first - rings.input_head);
  uint32_t at = first;
  for (const agentgpu_input& input : inputs.first(std::min(inputs.size(), room))) {
    __builtin_prefetch(&ring.at(at + kPrefetchSlots), 1);
    if (!write_short_event(ring.at(at), input)) break;
    ++at;
  }
  rings.input_tail = at;
  return at - first;
}

[[gnu::noinline]] bool Channel::write_other(Rings& rings, const agentgpu_input& input) {
  if (input.kind == AGENTGPU_EVENT && input.key_bytes == 0) {
    return problem_with_content(input) == nullptr &&
           write_slots(rings, input, slots_for(words_for(input)), input.index, {});
  }
  if (problem_with(input) != nullptr) return false;
  const uint32_t slots = input.kind == AGENTGPU_INSPECT
                             ? shm::kInspectSlots
                             : slots_for(words_for(input) + (input.key_bytes + 7) / 8);
  return write_slots(rings, input, slots, input.kind == AGENTGPU_OPEN ? input.key_bytes : input.index,
                     {input.key, input.key_bytes});
}

bool Channel::submit_query(const Query& query) {
  const std::array<agentgpu_value, 7> terms{{{shm::kStateTerm, query.state},
                                             {shm::kAgeMinMsTerm, query.age_min_ms},
                                             {shm::kAgeMaxMsTerm, query.age_max_ms},
                                             {shm::kLimitTerm, query.limit},
                                             {shm::kOnlyCountsTerm, query.only_counts ? 1 : 0},
                                             {shm::kOrphanTerm, query.is_orphan ? 1 : 0},
                                             {shm::kOnlyNewsTerm, query.only_news ? 1 : 0}}};
  agentgpu_input input{};
  input.kind = static_cast<uint8_t>(query.is_watch ? InputKind::kWatch : InputKind::kList);
  input.session = query.session;
  input.name = query.program;
  input.run = query.cursor;
  input.flags = query.is_ownerless ? shm::input_flag::kOwnerless : 0;
  if (query.is_transient) input.flags |= shm::input_flag::kTransient;
  input.values = terms.data();
  input.value_count = terms.size();
  const auto prefix_bytes = static_cast<uint32_t>(query.prefix.size());
  const uint32_t slots = slots_for(words_for(input) + (prefix_bytes + 7) / 8);
  if (!have_room(slots)) return false;
  const uint64_t listed = std::min<uint64_t>(shm::shard_of_cursor(query.cursor), shards_ - 1);
  for (Rings& rings : query.is_watch ? all_rings() : all_rings().subspan(listed, 1)) {
    write_slots(rings, input, slots, prefix_bytes, query.prefix);
    rings.publish_inputs();
  }
  return true;
}

[[gnu::noinline]] void Channel::Rings::stamp_sample(uint32_t number) {
  shm::Segment::Sample& sample = segment->sample;
  shm::store(sample.input_tail, input_tail, std::memory_order_relaxed);
  shm::store(sample.submitted_ns, shm::monotonic_ns(), std::memory_order_relaxed);
  // Pairs with the acquire in `LatencySampler::take`.
  shm::store(sample.number, sampled = number, std::memory_order_release);
}

void Channel::stamp_inputs(shm::Segment& segment, uint32_t first, uint32_t end) const {
  const int64_t now_ns = virtual_now_ns_ != nullptr ? *virtual_now_ns_ : shm::monotonic_ns();
  for (uint32_t at = first; at != end; ++at) segment.submitted_ns[at % limits::kInputSlots] = now_ns;
}

// An input keeps its position and its time. One that the journal has already stepped keeps only its position.
void Channel::copy_inputs(const Rings& rings, shm::Segment& fresh, uint32_t first) const {
  shm::Segment& old = *rings.segment;
  bool is_spent = false;
  for (uint32_t at = first; at != rings.input_tail; ++at) {
    InputSlot& slot = fresh.inputs.at(at) = old.inputs.at(at);
    if (slot.kind != InputKind::kContinuation) is_spent = fresh.spent.has(at);
    if (is_spent) slot.kind = InputKind::kSpent;
    fresh.submitted_ns[at % limits::kInputSlots] = old.submitted_ns[at % limits::kInputSlots];
  }
  if (old.wants_times == 0) stamp_inputs(fresh, first, rings.input_tail);
}

void Channel::Rings::publish_inputs() const {
  // Pairs with the acquire in `Poll::poll_port`: the slots are written before the engine reads them.
  shm::store(segment->inputs.tail, input_tail, std::memory_order_release);
}

bool Channel::Rings::has_room(uint32_t slots) {
  if (input_tail + slots - input_head <= limits::kInputSlots) return true;
  // Pairs with the release in `Publisher::publish_indexes`: the engine has copied what we now overwrite.
  input_head = shm::load(segment->inputs.head, std::memory_order_acquire);
  return input_tail + slots - input_head <= limits::kInputSlots;
}

// Inlined, so that an event pays nothing for what only other inputs have.
[[gnu::always_inline]] inline bool Channel::write_slots(Rings& rings, const agentgpu_input& input,
                                                        uint32_t slots, uint32_t index,
                                                        std::string_view key) {
  if (!rings.has_room(slots)) return false;
  auto& ring = rings.segment->inputs;
  const uint32_t first = rings.input_tail;
  rings.input_tail += slots;
  __builtin_prefetch(&ring.at(first + kPrefetchSlots), 1);

  InputSlot* slot = &ring.at(first);
  write_head(*slot, input, slots, index);
  for (uint32_t i = 1; i < slots; ++i) {
    ring.at(first + i).kind = InputKind::kContinuation;
    ring.at(first + i).slots = static_cast<uint8_t>(i);
  }

  uint32_t at = first;
  uint32_t word = InputSlot::kFixedWords;
  const auto put = [&](uint64_t bits) {
    if (word == InputSlot::kWords) {
      slot = &ring.at(++at);
      word = 0;
    }
    slot->words[word++] = bits;
  };
  if (input.run != 0) put(input.run);
  if ((input.flags & AGENTGPU_HAS_SEQ) != 0) put(input.seq);
  encode_values(input, put);
  for (size_t byte = 0; byte < key.size(); byte += 8) put(word_of(key, byte));
  return true;
}

}  // namespace agentgpu::client
