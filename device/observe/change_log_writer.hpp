// Fills the change log. Without a journal it does nothing.
#pragma once

#include "device/sessions/key_texts.hpp"

namespace agentgpu::device {

template <typename Team>
class ChangeLogWriter {
 public:
  AGENTGPU_LANE explicit ChangeLogWriter(const Shard& shard) : shard_(shard), state_(shard.state->log) {}

  // The session is read when the round ends, so this may come before the change, or twice.
  AGENTGPU_LANE void note_image(Ref ref, bool with_key = false) const {
    if (!is_on()) return;
    next_in<Team>(shard_.scratch->images, state_.images) = {ref, with_key};
    if constexpr (TakesStrips<Team>) Team::prefetch_own(&extras_at(shard_, ref));
  }
  [[nodiscard]] AGENTGPU_LANE Note& add_note() const {
    Note& note = next_in<Team>(page().notes, state_.page.notes);
    note.change_units_before = Team::get(state_.page.change_units);
    return note;
  }
  [[nodiscard]] AGENTGPU_LANE Change& add_change(uint32_t values) const {
    const uint32_t at = Team::add(state_.page.change_units, Change::units_for(values));
    AGENTGPU_ASSERT(at + Change::units_for(values) <= page().changes.size());
    return reinterpret_cast<Change&>(page().changes[at]);
  }
  AGENTGPU_LANE void note_erasure(const Session& session) const {
    if (is_on()) next_in<Team>(page().erasures, state_.page.erasures) = {session.key, session.space};
  }
  AGENTGPU_LANE void note_lease(const Lease& lease) const {
    if (is_on()) next_in<Team>(page().leases, state_.page.leases) = lease;
  }

  // One lane, along with the rings.
  AGENTGPU_LANE void poll() const {
    if (!is_on()) return;
    const uint64_t sweep_request = Team::peek(shard_.log->sweep_request);
    const uint32_t commits = Team::peek(shard_.log->commits);
    // Pairs with the release in `Committer::drain`: the host has read the page that we may now overwrite. It
    // is the last read, since a later one would wait for it.
    state_.drained = Team::acquire_change(shard_.log->drained, state_.drained);
    state_.sweep_request = sweep_request;
    // Clients answer a decision when they see it, so that is when the quiet spell starts.
    if (commits != state_.commits) Team::set(shard_.state->made_progress, 1U);
    state_.commits = commits;
  }

  // False if the host is behind. The round is then skipped, and the team stays.
  [[nodiscard]] AGENTGPU_LANE bool open_page(Team& team) const {
    if (!is_on() || team.agree([&] { return state_.filled - state_.drained < ChangeLog::kPages; }))
      return true;
    team.one([&] { shard_.state->made_progress = 1; });
    return false;
  }

  AGENTGPU_LANE void close_page(Team& team) const {
    if (!is_on()) return;
    if (team.agree([&] { return is_sweeping(); })) sweep(team);
    const uint32_t images = team.agree([&] { return state_.images; });
    team.each(shard_.state->pending_port_count, [&](uint32_t i) {
      const uint32_t number = shard_.scratch->pending_ports[i];
      const Port& port = shard_.ports[number];
      const bool is_transient = shard_.queries->transients[number] == port.attached_handle;
      page().progress[i] = {port.attached_handle, port.freed_head(), port.decision_tail, port.queue,
                            port.capacity,        port.span,         is_transient};
      if (port.span > 0) page().waiting[i] = shard_.attachments[number].waiting_ring->waiting;
    });
    const uint32_t units = team.scan(
        images, [&](uint32_t i) { return units_of(shard_.scratch->images[i]); },
        [&](uint32_t i, uint32_t before, uint32_t own) {
          if (own > 0) write_image(shard_.scratch->images[i], &page().images[before]);
        });
    team.one([&] { hand_over(units); });
  }

 private:
  static constexpr uint32_t kSweepSlots = arithmetic::min(2 * Team::kSteps, kStepsMax);

  [[nodiscard]] AGENTGPU_LANE bool is_on() const { return shard_.log != nullptr; }
  [[nodiscard]] AGENTGPU_LANE ChangeLogPage& page() const {
    return shard_.log->pages[state_.filled % ChangeLog::kPages];
  }

  [[nodiscard]] AGENTGPU_LANE uint32_t key_bytes(const ImageRequest& request, const Session& session) const {
    return request.with_key ? KeyTexts<Team>(shard_).bytes(extras_of(shard_, session).key_text) : 0;
  }

  [[nodiscard]] AGENTGPU_LANE uint32_t units_of(const ImageRequest& request) const {
    const Session& session = session_at(shard_, request.ref);
    if (!session.is(Session::kLive)) return 0;
    const StateEntry& state = shard_.tables.states[session.state];
    return Image::units_for(words_in_use(state, session.count) + state.setting_count,
                            key_bytes(request, session));
  }

  AGENTGPU_LANE void write_image(const ImageRequest& request, LogUnit* to) const {
    Session& session = session_at(shard_, request.ref);
    const StateEntry& state = shard_.tables.states[session.state];
    const uint32_t own_words = words_in_use(state, session.count);
    const uint32_t words = own_words + state.setting_count;
    AGENTGPU_ASSERT(sizeof(Session) + 8 * own_words <= record_bytes(request.ref >> shard_.slot_bits));
    auto& image = *reinterpret_cast<Image*>(to);
    image.session = session;
    image.seq = extras_of(shard_, session).seq;
    image.owner_tag = extras_of(shard_, session).owner_tag;
    const uint32_t pool = request.ref >> shard_.slot_bits;
    const uint32_t slot = request.ref - (pool << shard_.slot_bits);
    image.place = pool << kPlaceBits | (slot * shard_.shards + shard_.number);
    image.next_copy = state.queue != 0 ? queue_place_at(shard_, request.ref).next_copy : uint16_t{0};
    image.words = static_cast<uint8_t>(words);
    image.with_key = request.with_key;
    auto* const rest = reinterpret_cast<int64_t*>(&image + 1);
    each_declared_var(shard_, session, [&](uint32_t i, int64_t value) { rest[i] = value; });
    for (uint32_t i = state.var_count; i < own_words; ++i) rest[state.setting_count + i] = session.words()[i];
    auto* const text = reinterpret_cast<char*>(rest + words);
    const auto put = [&](uint32_t i, char byte) { text[i] = byte; };
    image.key_bytes = static_cast<uint8_t>(
        request.with_key ? KeyTexts<Team>(shard_).read(extras_of(shard_, session).key_text, put) : 0);
  }

  AGENTGPU_LANE void hand_over(uint32_t image_units) const {
    ChangeLogPage::Summary& summary = state_.page;
    AGENTGPU_ASSERT(image_units <= page().images.size());
    state_.images = 0;
    summary.progress = shard_.state->pending_port_count;
    if ((image_units | summary.notes | summary.change_units | summary.erasures | summary.leases |
         summary.progress | summary.ended_sweep) == 0)
      return;
    mark<Mark::kLogPage>();
    AGENTGPU_ASSERT(state_.filled - state_.drained < ChangeLog::kPages);
    summary.now_ns = shard_.state->now_ns;
    summary.last_run = shard_.state->last_run;
    summary.live_sessions = shard_.state->sessions;
    summary.live_leases = shard_.state->leases;
    summary.image_units = image_units;
    page().summary = summary;
    state_.swept += summary.swept;
    summary = {};
    // Pairs with the acquire in `Committer::drain`. The barrier before this section makes it cover what other
    // lanes wrote, in the page and in the outboxes.
    Team::release(shard_.log->filled, ++state_.filled);
  }

  [[nodiscard]] AGENTGPU_LANE bool is_sweeping() const {
    return state_.sweep_request >> 32 != state_.sweep || (state_.sweep_pool <= kPools && allowance() > 0);
  }
  [[nodiscard]] AGENTGPU_LANE uint32_t allowance() const {
    const auto most = static_cast<uint32_t>(state_.sweep_request);
    return most - arithmetic::min(most, state_.swept);
  }
  [[nodiscard]] AGENTGPU_LANE uint32_t slots_left() const {
    const State& state = *shard_.state;
    return (state_.sweep_pool < kPools ? state.used_count[state_.sweep_pool] : state.used_leases) -
           state_.sweep_slot;
  }

  // Records never move, and one that is created behind the sweep is logged as new.
  AGENTGPU_RARE void sweep(Team& team) const {
    team.one([&] { find_unswept(); });
    const uint32_t count = team.agree([&] {
      return state_.sweep_pool > kPools
                 ? 0
                 : arithmetic::min(arithmetic::min(kSweepSlots, allowance()), slots_left());
    });
    team.each(count, [&](uint32_t i) {
      if (sweep_slot(state_.sweep_slot + i)) Team::add(state_.page.swept, 1U);
    });
    team.one([&] { state_.sweep_slot += count; });
  }

  AGENTGPU_LANE void find_unswept() const {
    if (const auto wanted = static_cast<uint32_t>(state_.sweep_request >> 32); wanted != state_.sweep) {
      state_.sweep = wanted;
      state_.swept = state_.sweep_pool = state_.sweep_slot = 0;
    }
    for (; state_.sweep_pool <= kPools && slots_left() == 0; ++state_.sweep_pool) state_.sweep_slot = 0;
    if (state_.sweep_pool > kPools) state_.page.ended_sweep = state_.sweep;
    shard_.state->made_progress = 1;
  }

  [[nodiscard]] AGENTGPU_LANE bool sweep_slot(uint32_t slot) const {
    if (state_.sweep_pool == kPools) {
      const Lease& lease = shard_.leases[slot + 1];
      if (lease.run != 0) note_lease(lease);
      return lease.run != 0;
    }
    const Ref ref = state_.sweep_pool << shard_.slot_bits | slot;
    const bool is_live = session_at(shard_, ref).is(Session::kLive);
    if (!is_live) return false;
    mark<Mark::kSweep>();
    note_image(ref, true);
    return true;
  }

  const Shard& shard_;
  ChangeLogState& state_;
};

}  // namespace agentgpu::device
