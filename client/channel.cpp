// The channel's decisions, handshakes and names.
#include "client/channel.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <utility>

namespace agentgpu::client {
namespace {

using shm::InputKind;
namespace flag = shm::decision_flag;

// The public numbers are the layout's, so they pass through unchanged.
template <typename A, typename B>
constexpr bool same(A a, B b) {
  return static_cast<int>(a) == static_cast<int>(b);
}
static_assert(same(AGENTGPU_OPEN, InputKind::kOpen) && same(AGENTGPU_SERVE, InputKind::kServe) &&
              same(AGENTGPU_DISOWN, InputKind::kDisown) && same(AGENTGPU_IDLE, InputKind::kIdle));
static_assert(same(AGENTGPU_KEEP, shm::input_flag::kKeep) &&
              same(AGENTGPU_HAS_SEQ, shm::input_flag::kHasSeq) &&
              same(AGENTGPU_IF_OWNERLESS, shm::input_flag::kOwnerless) &&
              same(AGENTGPU_CHILD, shm::input_flag::kChild) &&
              same(AGENTGPU_TELL_CLOSE, shm::input_flag::kTellClose));
static_assert(same(AGENTGPU_REFUSED, shm::Status::kRefused));
static_assert(same(AGENTGPU_REASON_DRAINING, shm::Reason::kDraining));
static_assert(same(AGENTGPU_NOTICE, flag::kNotice) && same(AGENTGPU_FINAL, flag::kFinal) &&
              same(AGENTGPU_CALL, flag::kCall) && same(AGENTGPU_RESULT, flag::kResult) &&
              same(AGENTGPU_ELSEWHERE, flag::kElsewhere) && same(AGENTGPU_REDELIVERED, flag::kRedelivered) &&
              same(AGENTGPU_OPEN_INDEXES, flag::kOpenIndexes) && same(AGENTGPU_WORK, flag::kWork) &&
              same(AGENTGPU_OWNED, flag::kOwned) && same(AGENTGPU_REPORT, flag::kReport) &&
              same(AGENTGPU_OVERFLOW, flag::kOverflow));

constexpr shm::Catalog::State kNoState{};
constexpr uint32_t kSlotBytes = sizeof(shm::DecisionSlot);
constexpr uint32_t kKeyRoomBytes = shm::kKeySlotsMax * kSlotBytes;  // Keys are copied in whole slots.
static_assert(kKeyRoomBytes >= limits::kKeyBytes + 2);

// Of ring positions, which wrap.
constexpr bool is_within(uint32_t position, uint32_t first, uint32_t last) {
  return position - first <= last - first;
}

// Work carries its index where other decisions have their tag.
void narrow_to_copy(agentgpu_decision& decision) {
  decision.index = static_cast<uint16_t>(std::exchange(decision.tag, 0) % limits::kCopies);
  decision.flags |= AGENTGPU_OPEN_INDEXES;
  std::ranges::fill(decision.open_indexes, 0);
  decision.open_indexes[decision.index / 64] = uint64_t{1} << decision.index % 64;
}

}  // namespace

Channel::Channel(std::span<shm::Segment> segments, const shm::Catalog& catalog, const int64_t* virtual_now_ns)
    : catalog_(&catalog), virtual_now_ns_(virtual_now_ns), shards_(static_cast<uint32_t>(segments.size())) {
  for (uint32_t shard = 0; shard < shards_; ++shard) {
    Rings& rings = rings_.at(shard);
    rings.segment = &segments[shard];
    rings.input_tail = rings.input_head = rings.decision_head = shm::kFirstPosition;
  }
}

template <typename Keeps>
[[gnu::always_inline]] inline bool Channel::read_ring(Rings& rings, std::span<agentgpu_decision> decisions,
                                                      size_t& count, Keeps keeps) {
  auto& ring = rings.segment->decisions;
  const uint32_t first = rings.decision_head;
  __builtin_prefetch(&ring.at(first));  // So that it travels along with the tail.
  // Pairs with the release in `Publisher::publish_indexes`: the slots are written before we read them.
  const uint32_t tail = shm::load(ring.tail, std::memory_order_acquire);
  bool may_go_on = true;
  while (may_go_on && rings.decision_head != tail && count < decisions.size()) {
    if (tail - rings.decision_head > kPrefetchSlots)
      __builtin_prefetch(&ring.at(rings.decision_head + kPrefetchSlots));
    may_go_on = read(rings, decisions[count]);
    if (!keeps(decisions[count])) break;
    ++count;
  }
  // Pairs with the acquire in `Poll::refresh_room`: we have read what the engine may now overwrite.
  if (rings.decision_head != first) shm::store(ring.head, rings.decision_head, std::memory_order_release);
  return may_go_on;
}

size_t Channel::poll(std::span<agentgpu_decision> decisions) {
  if (is_out_of_touch()) [[unlikely]]
    return 0;
  key_bytes_used_ = 0;
  if (shards_ > 1) [[unlikely]]
    return gather(decisions);
  size_t count = 0;
  read_ring(rings_[0], decisions, count, [](const agentgpu_decision&) { return true; });
  return count;
}

// Each poll starts after the shard where the last one ended, so that none is passed over.
[[gnu::noinline]] size_t Channel::gather(std::span<agentgpu_decision> decisions) {
  size_t count = 0;
  for (uint32_t tried = 0; tried < shards_ && count < decisions.size(); ++tried) {
    if (++last_read_ == shards_) last_read_ = 0;
    Rings& rings = rings_[last_read_];
    const auto keeps = [&](agentgpu_decision& decision) {
      return (decision.flags & flag::kPartial) == 0 || completes(rings, decision);
    };
    if (!rings.is_held && !read_ring(rings, decisions, count, keeps)) break;
  }
  return count;
}

// A ring is read no further than its answer to a serve or a watch, until every shard's has come. So the one
// decision follows all that came before it on any shard, and precedes the work and the matches that it
// brings.
bool Channel::completes(Rings& rings, agentgpu_decision& partial) {
  rings.is_held = true;
  if (partial.status == AGENTGPU_REFUSED) refusal_ = partial;
  if (!std::ranges::all_of(all_rings(), &Rings::is_held)) return false;
  for (Rings& each : all_rings()) each.is_held = false;
  partial = std::exchange(refusal_, std::nullopt).value_or(partial);
  partial.flags &= ~flag::kPartial;
  return true;
}

[[gnu::always_inline]] inline bool Channel::read(Rings& rings, agentgpu_decision& decision) {
  // Read in place: a copy would be stored in some pieces and loaded in others, and stall.
  const auto& head = *std::launder(
      reinterpret_cast<const shm::DecisionHead*>(&rings.segment->decisions.at(rings.decision_head)));
  // A mask, since a branch on it would often be mispredicted.
  const uint16_t if_call = (head.flags & flag::kCall) / flag::kCall * UINT16_MAX;
  const shm::Catalog::State& state = head.state == shm::kNoState ? kNoState : catalog_->states[head.state];

  decision.session = {head.key.low, head.key.high};
  decision.run = head.run;
  decision.tag = head.tag;
  decision.call = head.call;
  decision.count = head.count & if_call;
  decision.flags = head.flags & ~(flag::kWide | flag::kInspection | flag::kKey | flag::kObservation);
  decision.state = state.name;
  decision.effect = state.effect & if_call;
  decision.subject = head.count & ~if_call;
  decision.status = static_cast<uint8_t>(head.status);
  decision.reason = static_cast<uint8_t>(head.reason);
  decision.value_count = head.value_count;
  std::memcpy(decision.value_names, state.args.data(), sizeof decision.value_names);
  decision.inspection = nullptr;
  decision.key = nullptr;
  decision.key_bytes = decision.index = decision.program = 0;
  decision.version = 0;
  std::copy(head.narrow.begin(), head.narrow.end(), decision.values);
  // The next slot's address then waits for no load from this one.
  const uint32_t second = ++rings.decision_head;
  if (head.slots == 1) [[likely]]
    return true;
  rings.decision_head += head.slots - 1U;
  return read_extra_slots(rings, second, head.flags, head.state, decision);
}

[[gnu::noinline]] bool Channel::read_extra_slots(Rings& rings, uint32_t at, uint16_t flags, uint32_t state,
                                                 agentgpu_decision& decision) {
  if ((flags & flag::kWide) != 0) {
    std::copy_n(rings.segment->decisions.at(at++).words.begin(), decision.value_count, decision.values);
  }
  if ((flags & flag::kOpenIndexes) != 0) {
    std::copy_n(rings.segment->decisions.at(at++).words.begin(), limits::kCopies / 64, decision.open_indexes);
  }
  if ((flags & flag::kInspection) != 0) {
    at += read_inspection(*rings.segment, at, catalog_->states[state]);
    decision.inspection = &inspection_;
  }
  if ((flags & flag::kKey) != 0) read_key(*rings.segment, at, catalog_->states[state], decision);
  if ((flags & flag::kWork) != 0) narrow_to_copy(decision);
  if ((flags & flag::kObservation) != 0) read_match(rings);
  return (flags & (flag::kInspection | flag::kObservation)) == 0 &&
         keys_.size() - key_bytes_used_ >= kKeyRoomBytes;
}

void Channel::read_match(Rings& rings) {
  const auto observation =
      std::bit_cast<shm::Observation>(rings.segment->decisions.at(rings.decision_head - 1));
  const bool has_left_state =
      observation.step.cause != shm::Cause::kNone && observation.step.from_state != shm::kNoState;
  match_ = {observation, has_left_state ? catalog_->states[observation.step.from_state].name : shm::Name{0}};
  rings.gaps = std::exchange(match_.gaps, 0);
  for (const Rings& each : all_rings()) match_.gaps += each.gaps;
}

void Channel::read_key(shm::Segment& segment, uint32_t at, const shm::Catalog::State& state,
                       agentgpu_decision& decision) {
  char* const start = &keys_[key_bytes_used_];
  std::memcpy(start, &segment.decisions.at(at), kSlotBytes);
  const uint32_t bytes = std::min<uint32_t>(static_cast<uint8_t>(*start), limits::kKeyBytes);
  for (uint32_t copied = kSlotBytes; copied <= bytes; copied += kSlotBytes) {
    std::memcpy(start + copied, &segment.decisions.at(++at), kSlotBytes);
  }
  start[1 + bytes] = '\0';
  key_bytes_used_ += bytes + 2;

  const shm::Catalog::Version& version = catalog_->versions[state.version];
  decision.key = start + 1;
  decision.key_bytes = static_cast<uint16_t>(bytes);
  decision.program = version.program;
  decision.version = version.number;
}

uint32_t Channel::read_inspection(shm::Segment& segment, uint32_t at, const shm::Catalog::State& state) {
  const shm::Catalog::Version& version = catalog_->versions[state.version];
  for (uint32_t i = 0; i < version.var_count; ++i) {
    inspected_vars_[i] = {version.vars[i], segment.decisions.at(at + 1 + i / 8).words[i % 8]};
  }
  const auto& words = segment.decisions.at(at).words;
  inspection_ = {.age_ms = words[shm::kAgeMs],
                 .timeout_in_ms = words[shm::kTimeoutInMs],
                 .deadline_in_ms = words[shm::kDeadlineInMs],
                 .seq = words[shm::kSeq],
                 .vars = inspected_vars_.data(),
                 .var_count = version.var_count,
                 .version = version.number,
                 .program = version.program,
                 .queue = state.queue,
                 .has_seq = static_cast<uint8_t>(words[shm::kHasSeq]),
                 .kept = static_cast<uint8_t>(words[shm::kKept]),
                 .owned = static_cast<uint8_t>(words[shm::kOwned]),
                 .idle = static_cast<uint8_t>(words[shm::kIsIdle])};
  return 1 + (version.var_count + 7) / 8;
}

bool Channel::Rings::fits(shm::Segment& fresh) const {
  // Relaxed: the daemon wrote these before its reply on the socket.
  const uint32_t taken = shm::load(segment->inputs.head, std::memory_order_relaxed);
  const uint32_t journaled = shm::load(fresh.inputs.head, std::memory_order_relaxed);
  const uint32_t first_kept = shm::load(fresh.decisions.head, std::memory_order_relaxed);
  const uint32_t decided = shm::load(fresh.decisions.tail, std::memory_order_relaxed);
  return is_within(journaled, taken, input_tail) && is_within(decision_head, first_kept, decided) &&
         (journaled == input_tail || segment->inputs.at(journaled).kind != InputKind::kContinuation);
}

bool Channel::move_to(std::span<shm::Segment> fresh, const shm::Catalog& catalog) {
  if (!std::ranges::equal(all_rings(), fresh, &Rings::fits)) return false;
  for (uint32_t shard = 0; shard < shards_; ++shard) {
    Rings& rings = rings_[shard];
    rings.input_head = shm::load(fresh[shard].inputs.head, std::memory_order_relaxed);  // As in `fits`.
    copy_inputs(rings, fresh[shard], rings.input_head);
    rings.segment = &fresh[shard];
    rings.rung_for = rings.sampled = 0;
    // As in `poll`. The engine may now overwrite what the last daemon had already given us.
    shm::store(rings.segment->decisions.head, rings.decision_head, std::memory_order_release);
    rings.publish_inputs();
  }
  catalog_ = &catalog;
  sleeps_ = 0;
  names_.clear();
  return true;
}

bool Channel::must_ring_for_inputs() { return must_ring(UINT32_MAX); }
bool Channel::must_ring_for_room() { return must_ring(shm::kWantsRoom); }

// One bell wakes every shard.
bool Channel::must_ring(uint32_t wanted_bits) {
  // Pairs with the fence in `ParkedFlags::raise`: either the engine's last look sees the
  // index that we just stored, or we see its flag.
  shm::full_fence();
  bool must = rings_[0].must_ring(wanted_bits);
  for (uint32_t shard = 1; shard < shards_; ++shard) must |= rings_[shard].must_ring(wanted_bits);
  return must;
}

bool Channel::Rings::must_ring(uint32_t wanted_bits) {
  const uint32_t parked = shm::load(segment->parked, std::memory_order_relaxed);
  if ((parked & wanted_bits) == 0 || parked == rung_for) return false;
  rung_for = parked;
  return true;
}

bool Channel::announce_sleep() {
  shm::store(rings_[0].segment->sleeps, ++sleeps_, std::memory_order_relaxed);
  // Pairs with the fence in `EngineThread::notify_clients`: either it sees our count, or we see the decision.
  // It pairs with that in `EngineThread::announce_doze` likewise.
  shm::full_fence();
  return !has_unread_decisions() && closure() == shm::Closure::kNone;
}

// Relaxed, in both: no slot is touched on the strength of the answer.
bool Channel::has_unread_decisions() const {
  return !is_out_of_touch() && std::ranges::any_of(all_rings(), [](const Rings& rings) {
    return !rings.is_held &&
           shm::load(rings.segment->decisions.tail, std::memory_order_relaxed) != rings.decision_head;
  });
}

bool Channel::has_untaken_inputs() const {
  return std::ranges::any_of(all_rings(), [](const Rings& rings) {
    return shm::load(rings.segment->inputs.head, std::memory_order_relaxed) != rings.input_tail;
  });
}

shm::Closure Channel::any_closure() const {
  for (const Rings& rings : all_rings()) {
    if (const shm::Closure cause = rings.closure(); cause != shm::Closure::kNone) return cause;
  }
  return shm::Closure::kNone;
}

agentgpu_name Channel::find_name(std::string_view text) {
  // Pairs with the release in `Names::publish`.
  const uint32_t count = shm::load(catalog_->published_count, std::memory_order_acquire);
  for (size_t i = names_.size(); i < count; ++i) {
    const shm::Name name = catalog_->published[i];
    names_.emplace(catalog_->names[name].data(), name);
  }
  const auto found = names_.find(text);
  return found == names_.end() ? 0 : found->second;
}

const char* Channel::name_text(agentgpu_name name) const {
  return name < shm::load(catalog_->name_count, std::memory_order_acquire) ? catalog_->names[name].data()
                                                                           : "";
}

}  // namespace agentgpu::client
