// Worker queues. A session whose call has copies to hand out waits on its queue's list. Each copy that a
// worker is sent becomes a lease on that worker's list, and goes back to the queue if the worker departs.
//
// All but `has_work_for` is for one lane.
#pragma once

#include "device/queues/lease_table.hpp"
#include "device/queues/worker_capacity.hpp"
#include "device/round/decision_writer.hpp"

namespace agentgpu::device {

template <typename Team>
class Queues {
 public:
  AGENTGPU_LANE explicit Queues(const Shard& shard)
      : shard_(shard), state_(*shard.state), counts_(*shard.census_counts) {}

  [[nodiscard]] AGENTGPU_LANE bool has_work_for(const Port& port) const {
    if (port.held >= port.capacity) return false;
    const bool has_calls = first_returned(port.queue) != kNoRef || first_waiting(port.queue) != kNoRef;
    if (shard_.capacity_words == nullptr) return has_calls;
    return WorkerCapacity<Team>(shard_, port).ask(has_calls && can_lease(port), port.capacity) && has_calls;
  }

  // What a step means to the queues.
  AGENTGPU_LANE void follow(const Step& step, const shm::InputSlot& input) const {
    const bool applied = step.status == shm::Status::kApplied;
    if (step.kind == Step::Kind::kServe && applied) return join(step, input);
    if (step.outcome >= Outcome::kEntered || (step.kind == Step::Kind::kClose && applied)) {
      enqueue(step.ref, 0);
    }
    if (step.kind == Step::Kind::kEvent && call_of(input) != 0) hear_reply(*step.sender, input);
  }

  // One copy to each of the round's workers in turn, until none can take more.
  AGENTGPU_LANE void hand_out(uint32_t windows) const {
    auto& takers = shard_.scratch->takers;
    uint32_t count = 0;
    for (uint32_t w = 0; w < windows; ++w) {
      const uint32_t port = shard_.scratch->windows[w].port;
      if (shard_.ports[port].capacity > 0) takers[count++] = static_cast<uint16_t>(port);
    }
    for (uint32_t budget = Team::kSteps; count > 0;) {
      uint32_t kept = 0;
      for (uint32_t i = 0; i < count && budget > 0; ++i) {
        if (!advance(shard_.ports[takers[i]])) continue;
        takers[kept++] = takers[i];
        state_.made_progress = 1;
        --budget;
      }
      count = kept;
    }
    if (state_.used_leases > 0) tidy();
  }

  // For a round without inputs. A returned copy counts as waiting until it is found to be unwanted.
  AGENTGPU_LANE void tidy_returned() const {
    if (counts_.returned_leases == 0) return;
    if (state_.unchecked_leases == 0) hurry_tidying();
    if (state_.unchecked_leases > 0) tidy();
  }

  // For a port whose client has gone.
  AGENTGPU_LANE void take_back(uint32_t port) const {
    const Ref first = LeaseList(shard_).first(kHeldLists + port);
    if (first == kNoRef) return;
    LeaseList(shard_).move_all(kHeldLists + port, kReturnedLists + shard_.leases[first].queue);
    counts_.waiting[shard_.leases[first].queue] += counts_.leases[port];
    counts_.returned_leases += counts_.leases[port];
    counts_.leases[port] = 0;
  }

  // Takes a session out of the line, and puts it at the end if its call has copies from `next_copy` on.
  AGENTGPU_LANE void enqueue(Ref ref, uint16_t next_copy) const {
    Session& session = session_at(shard_, ref);
    if (session.is(Session::kQueued)) dequeue(ref);
    const Queue queue = shard_.tables.states[session.state].queue;
    if (queue == 0 || !session.is(Session::kLive)) return;
    queue_place_at(shard_, ref) = {{}, next_copy, session.count, queue};
    if (next_copy >= session.count) return;
    counts_.waiting[queue] += session.count - next_copy;
    Waiting(shard_).append(kWaitingLists + queue, ref);
    session.set(Session::kQueued);
  }

  // Puts a lease that is on no list where its worker says.
  AGENTGPU_LANE void place(Ref ref) const {
    const Lease& lease = shard_.leases[ref];
    tally(lease, 1);
    if (!is_attached(lease.worker)) return LeaseList(shard_).append(kReturnedLists + lease.queue, ref);
    LeaseList(shard_).append(kHeldLists + port_of(lease.worker), ref);
    hold(shard_.ports[port_of(lease.worker)], lease.places);
  }

  // Null unless the session still waits for that copy.
  [[nodiscard]] AGENTGPU_LANE Session* awaiting(const Lease& lease) const {
    const SessionTable<Team> table(shard_);
    const Ref ref = table.find(lease.key, lease.space, table.hash(lease.key, lease.space));
    if (ref == kNoRef) return nullptr;
    Session& session = session_at(shard_, ref);
    const bool is_current =
        session.run == lease.run && session.call == lease.call && lease.index < session.count;
    return is_current && !is_answered(session, shard_.tables.states[session.state], lease.index) ? &session
                                                                                                 : nullptr;
  }

 private:
  static constexpr int32_t kWorkSlots = 2 + shm::kKeySlotsMax;
  static constexpr uint32_t kTidiedMax = 64;

  struct OfWaiting {
    static AGENTGPU_LANE Links& at(const Shard& shard, Ref ref) { return queue_place_at(shard, ref).links; }
  };
  using Waiting = CircularList<OfWaiting>;

  [[nodiscard]] AGENTGPU_LANE Ref first_returned(Queue queue) const {
    return LeaseList(shard_).first(kReturnedLists + queue);
  }
  [[nodiscard]] AGENTGPU_LANE Ref first_waiting(Queue queue) const {
    return Waiting(shard_).first(kWaitingLists + queue);
  }
  [[nodiscard]] AGENTGPU_LANE bool is_attached(uint32_t handle) const {
    return shard_.ports[port_of(handle)].attached_handle == handle;
  }

  // A returned copy brings its own lease.
  [[nodiscard]] AGENTGPU_LANE bool can_lease(const Port& port) const {
    const LeaseTable<Team> leases(shard_);
    return first_returned(port.queue) != kNoRef || (leases.has_room() && leases.is_within_quota(port.space));
  }

  AGENTGPU_LANE void hold(Port& port, int32_t places) const {
    port.held = static_cast<uint16_t>(port.held + places);
    if (shard_.capacity_words != nullptr) WorkerCapacity<Team>(shard_, port).add(places);
  }

  AGENTGPU_LANE void tally(const Lease& lease, uint32_t change) const {
    if (is_attached(lease.worker)) {
      counts_.leases[port_of(lease.worker)] += change;
    } else {
      counts_.waiting[lease.queue] += change;
      counts_.returned_leases += change;
    }
  }

  AGENTGPU_LANE void dequeue(Ref ref) const {
    const QueuePlace& place = queue_place_at(shard_, ref);
    AGENTGPU_ASSERT(counts_.waiting[place.queue] >= uint32_t{place.count} - place.next_copy);
    counts_.waiting[place.queue] -= place.count - place.next_copy;
    Waiting(shard_).remove(ref);
    session_at(shard_, ref).clear(Session::kQueued);
  }

  AGENTGPU_LANE void join(const Step& step, const shm::InputSlot& input) const {
    Port& port = *step.sender;
    // Only a client that garbles its ring can ask for two queues in one wave; it keeps the first.
    if (port.queue == 0) port.queue = shard_.tables.names[name_index(port.space, input.name)].queue;
    port.capacity = input.index;
    DecisionWriter<Team>(shard_, port).write_bare(step, input, 0);
  }

  // A reply that did not count leaves the lease, so that the copy is not lost with the worker.
  AGENTGPU_LANE void hear_reply(Port& port, const shm::InputSlot& input) const {
    const Ref ref =
        LeaseTable<Team>(shard_).find(lease_for(port, key_of(input), call_of(input), input.index));
    if (ref == 0) return;
    Lease& lease = shard_.leases[ref];
    const bool is_awaited = awaiting(lease) != nullptr;
    const bool is_for_another_run = has_run(input) && run_of(input) != lease.run;
    if (lease.places > (is_awaited && is_for_another_run ? 1 : 0)) {
      --lease.places;
      hold(port, -1);
    }
    if (lease.places == 0 && !is_awaited) return end(ref);
    ChangeLogWriter<Team>(shard_).note_lease(lease);
  }

  static AGENTGPU_LANE Lease lease_for(const Port& port, shm::Key key, uint32_t call, uint16_t index) {
    Lease lease{};
    lease.key = key;
    lease.call = call;
    lease.worker = port.handle;
    lease.index = index;
    lease.queue = port.queue;
    lease.space = port.space;
    return lease;
  }

  AGENTGPU_LANE void end(Ref ref) const {
    const Lease& lease = shard_.leases[ref];
    if (is_attached(lease.worker)) hold(shard_.ports[port_of(lease.worker)], -lease.places);
    tally(lease, ~0U);
    LeaseList(shard_).remove(ref);
    LeaseTable<Team>(shard_).erase(ref);
    ChangeLogWriter<Team>(shard_).note_lease(lease);
  }

  // Goes round the leases, and ends those that no reply will come for and nothing waits on. It creeps,
  // unless a call is waiting for a lease.
  AGENTGPU_RARE void tidy() const {
    const uint32_t hurried = arithmetic::min(state_.unchecked_leases, uint32_t{kTidiedMax});
    state_.unchecked_leases -= hurried;
    if (hurried > 0) state_.made_progress = 1;
    for (uint32_t i = 0; i < hurried + 1; ++i) {
      const Ref ref = state_.checked_lease = state_.checked_lease % state_.used_leases + 1;
      const Lease& lease = shard_.leases[ref];
      if (lease.run == 0 || (lease.places > 0 && is_attached(lease.worker))) continue;
      if (awaiting(lease) == nullptr) end(ref);
    }
  }

  // One whole round of the leases, if anything has happened since the last that could have freed one.
  AGENTGPU_LANE void hurry_tidying() const {
    const uint64_t happenings = state_.attachments_version +
                                state_.totals[static_cast<uint32_t>(shm::Status::kApplied)] +
                                state_.totals[static_cast<uint32_t>(shm::Status::kTimer)];
    if (happenings == state_.tidied_after) return;
    state_.tidied_after = happenings;
    state_.unchecked_leases = state_.used_leases;
  }

  // Deals with the head of the port's queue. False if that has to wait.
  AGENTGPU_RARE bool advance(Port& port) const {
    if (!has_work_for(port) || port.spare_slots < kWorkSlots) return false;
    if (!can_lease(port)) {
      hurry_tidying();
      return false;
    }
    // The place is kept from the other shards until a lease has it, if it comes to one.
    if (shard_.capacity_words != nullptr && !WorkerCapacity<Team>(shard_, port).take(port.capacity))
      return false;
    const Ref ref = first_returned(port.queue);
    ref != kNoRef ? advance_returned(port, ref) : advance_waiting(port, first_waiting(port.queue));
    if (shard_.capacity_words != nullptr) WorkerCapacity<Team>(shard_, port).add(-1);
    return true;
  }

  AGENTGPU_LANE void advance_returned(Port& port, Ref ref) const {
    Session* const session = awaiting(shard_.leases[ref]);
    const uint16_t index = shard_.leases[ref].index;
    end(ref);
    if (session == nullptr) return;
    send(port, *session, index, shm::decision_flag::kRedelivered);
    ++state_.totals[shm::kHandedOutAgain];
  }

  AGENTGPU_LANE void advance_waiting(Port& port, Ref ref) const {
    Session& session = session_at(shard_, ref);
    const uint16_t index = queue_place_at(shard_, ref).next_copy++;
    AGENTGPU_ASSERT(session.is(Session::kQueued) && index < session.count && counts_.waiting[port.queue] > 0);
    --counts_.waiting[port.queue];
    if (index + 1 == session.count) dequeue(ref);
    ChangeLogWriter<Team>(shard_).note_image(ref);
    if (!is_answered(session, shard_.tables.states[session.state], index)) send(port, session, index, 0);
  }

  AGENTGPU_LANE void send(Port& port, Session& session, uint16_t index, uint32_t flags) const {
    namespace flag = shm::decision_flag;
    const LeaseTable<Team> leases(shard_);
    Lease lease = lease_for(port, session.key, session.call, index);
    lease.run = session.run;
    lease.places = 1;
    if (const Ref earlier = leases.find(lease)) {
      lease.places += shard_.leases[earlier].places;
      end(earlier);
    }
    mark<Mark::kHandOut>();
    place(leases.create(lease));
    ChangeLogWriter<Team>(shard_).note_lease(lease);
    port.spare_slots -= kWorkSlots;
    flags |= flag::kNotice | flag::kWork | flag::kCall | flag::kKey;
    DecisionWriter<Team>(shard_, port).write(session, shm::Status::kApplied, lease.index, flags);
    ++state_.totals[shm::kHandedOut];
  }

  const Shard& shard_;
  State& state_;
  CensusCounts& counts_;
};

}  // namespace agentgpu::device
