// Finds, creates and erases sessions. Lanes may do any one of the three side by side.
#pragma once

#include "device/observe/census.hpp"
#include "device/observe/change_log_writer.hpp"
#include "device/round/input.hpp"
#include "device/sessions/key_texts.hpp"
#include "device/sessions/shared_settings.hpp"

namespace agentgpu::device {

template <typename Team>
class SessionTable {
 public:
  struct Origin {
    uint32_t window;
    Space space;
    Port* sender;  // Any, for a step that nobody sent.
  };

  AGENTGPU_LANE explicit SessionTable(const Shard& shard)
      : shard_(shard), buckets_(shard.buckets), bucket_count_(shard.bucket_count), seed_(shard.hash_seed) {}

  [[nodiscard]] AGENTGPU_LANE uint64_t hash(shm::Key key, Space space) const {
    const uint64_t seed_high = seed_.high * (2 * space + 1);
    const uint64_t a = key.low ^ seed_.low;
    const uint64_t b = key.high ^ seed_high;
    // Written as one product, GCC 12 would pass it through the stack.
    return static_cast<uint64_t>(static_cast<__uint128_t>(a) * b >> 64) ^ a * b;
  }

  AGENTGPU_LANE void prefetch_bucket(uint64_t hash) const { Team::prefetch(&buckets_[home(hash)]); }

  // Begins a round's step i, whose slot has the key, and the search for its session.
  AGENTGPU_LANE void start_step(uint32_t i, Step::Kind kind, Origin origin) const {
    const shm::InputSlot& input = shard_.scratch->slots[i];
    const uint64_t key_hash = hash(key_of(input), origin.space);
    prefetch_bucket(key_hash);
    fill_step(shard_.scratch->steps[i], input, kind, origin, key_hash, {});
  }

  static AGENTGPU_LANE void fill_step(Step& step, const shm::InputSlot& input, Step::Kind kind, Origin origin,
                                      uint64_t hash, Hint hint) {
    step.input = &input;
    step.sender = origin.sender;
    step.hash = hash;
    step.record = hint.record;
    step.ref = hint.ref;
    step.window = static_cast<uint16_t>(origin.window);
    step.successor = Step::kNone;
    step.kind = kind;
    step.space = origin.space;
    step.is_first = kind != Step::Kind::kSkip;
    step.follow_ups = 0;
    step.route = 0;
    step.subject = 0;
    step.outcome = Outcome::kNotRun;
    step.status = shm::Status::kApplied;
    step.reason = shm::Reason::kNone;
    step.event = nullptr;
    step.state = 0;
  }

  // Nearly always the session, if it exists. It compares all tags at once, and touches no record.
  [[nodiscard]] AGENTGPU_LANE Ref guess(uint64_t hash) const {
    const Bucket& bucket = buckets_[home(hash)];
    const uint32_t entry = Team::find_tag(bucket.tags.data(), tag(hash));
    return entry < Bucket::kEntries ? ~bucket.inverted_refs[entry] : kNoRef;
  }

  // If not, a session that `guess` finds no sign of does not exist.
  [[nodiscard]] AGENTGPU_LANE bool has_overflowed(uint64_t hash) const {
    return buckets_[home(hash)].overflows != 0;
  }

  AGENTGPU_LANE void prefetch_header(const Session& session) const {
    Team::prefetch(&session);
    Team::prefetch(&session.ref);
  }

  [[nodiscard]] AGENTGPU_LANE Hint hint(uint64_t hash) const {
    const Ref ref = guess(hash);
    if (ref == kNoRef) return {};
    return {&session_at(shard_, ref), ref, record_bytes(ref >> shard_.slot_bits) - 1};
  }

  // Gives a step its session's record if it can guess it, and has that fetched.
  AGENTGPU_LANE bool guess_record(Step& step) const {
    const Hint guessed = hint(step.hash);
    if (guessed.record == nullptr) return false;
    step.record = guessed.record;
    step.ref = guessed.ref;
    if (TakesStrips<Team> || shard_.tuning.fetch_records) {
      mark<Mark::kFetchedRecord>();
      TakesStrips<Team> ? guessed.fetch_rest<Team, 0>() : guessed.fetch_long_lines<Team>();
    }
    return true;
  }

  [[nodiscard]] AGENTGPU_RARE Ref find(shm::Key key, Space space, uint64_t hash) const {
    if (guess(hash) == kNoRef && !has_overflowed(hash)) return kNoRef;
    uint32_t at = home(hash);
    for (uint32_t tried = 0; tried < bucket_count_; ++tried, at = after(at)) {
      const Bucket& bucket = buckets_[at];
      for (uint32_t i = 0; i < Bucket::kEntries; ++i) {
        const Ref ref = ~bucket.inverted_refs[i];
        if (bucket.tags[i] == tag(hash) && session_at(shard_, ref).is_named(key, space)) return ref;
      }
      if (bucket.overflows == 0) break;
    }
    return kNoRef;
  }

  // The caller has made sure that the key is new and the table has room.
  [[nodiscard]] AGENTGPU_LANE Ref create(uint64_t hash, uint32_t pool) const {
    const Ref ref = pool << shard_.slot_bits | FreeSlots<Team>(shard_, pool).take();
    AGENTGPU_ASSERT(ref >> shard_.slot_bits == pool && !session_at(shard_, ref).is(Session::kLive));
    for (uint32_t at = home(hash);; at = after(at)) {
      Bucket& bucket = buckets_[at];
      for (uint32_t i = 0; i < Bucket::kEntries; ++i) {
        if (!Team::claim(bucket.inverted_refs[i], ~ref)) continue;
        bucket.tags[i] = tag(hash);
        return ref;
      }
      Team::add(bucket.overflows, 1U);
    }
  }

  // The record keeps its links until the next `create`, so it can still be taken off its lists.
  AGENTGPU_RARE void erase(uint64_t hash, Ref ref) const {
    Session& session = session_at(shard_, ref);
    ChangeLogWriter<Team>(shard_).note_erasure(session);
    Census<Team>(shard_).count_erasure(session);
    if (!session.is(Session::kAging)) Team::add(shard_.usage[session.space].sessions, ~0U);
    free(hash, ref);
  }

  // Of a session that nothing has counted or logged.
  AGENTGPU_LANE void free(uint64_t hash, Ref ref) const {
    const Session& session = session_at(shard_, ref);
    AGENTGPU_ASSERT(session.is(Session::kLive) && hash == this->hash(session.key, session.space));
    discard(hash, ref);
  }

  // Undoes `create`, even if the record was never filled in.
  AGENTGPU_LANE void discard(uint64_t hash, Ref ref) const {
    Session& session = session_at(shard_, ref);
    session.clear(~uint32_t{Session::kLinked | Session::kQueued | Session::kShares});
    KeyTexts<Team>(shard_).erase(extras_at(shard_, ref).key_text);
    SharedSettings<Team>(shard_).release(session.settings);
    const uint32_t pool = ref >> shard_.slot_bits;
    FreeSlots<Team>(shard_, pool).give_back(ref - (pool << shard_.slot_bits));
    Team::add(shard_.state->sessions, ~0U);
    for (uint32_t at = home(hash);; at = after(at)) {
      Bucket& bucket = buckets_[at];
      for (uint32_t i = 0; i < Bucket::kEntries; ++i) {
        if (Team::get(bucket.inverted_refs[i]) != ~ref) continue;
        bucket.tags[i] = 0;
        return Team::set(bucket.inverted_refs[i], 0U);
      }
      Team::add(bucket.overflows, ~0U);
    }
  }

 private:
  static constexpr uint16_t tag(uint64_t hash) { return static_cast<uint16_t>(hash >> 32 | 1); }

  [[nodiscard]] AGENTGPU_LANE uint32_t home(uint64_t hash) const {
    return static_cast<uint32_t>((hash & 0xFFFF'FFFF) * bucket_count_ >> 32);
  }
  [[nodiscard]] AGENTGPU_LANE uint32_t after(uint32_t at) const {
    return at + 1 == bucket_count_ ? 0 : at + 1;
  }

  const Shard& shard_;
  // Copies, which a loop can keep in registers whatever it stores.
  Bucket* buckets_;
  uint32_t bucket_count_;
  shm::Key seed_;
};

}  // namespace agentgpu::device
