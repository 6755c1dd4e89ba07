/* One client's rings, and the handshakes by which each side sleeps and is woken. Names are the code's.
 *
 * A lost wake-up ends with the client asleep for ever, which spin reports as an invalid end state. A
 * record that is read too early, or a decision that is seen before it is on disk, fails an assertion.
 *
 * check.sh sets these, since all of them at once would take minutes:
 *   SLOTS    1 or 2, in each ring.
 *   GPU      The team and the thread that watches it are apart.
 *   DURABLE  Decisions wait for the disk.
 *   PAUSE    The socket loop stops the engine once.
 *   DOZE     Beside a kernel, the thread dozes until a doorbell. The real doze also ends by itself.
 *   RECORDS  Slots have contents, and nobody parks or sleeps.
 *   WITHOUT  One of the following precautions, to show that the model fails without it. */

#define NOTHING 0
#define RING_FENCE 1       /* Channel::must_ring */
#define PARK_FENCE 2       /* ParkedFlags::raise */
#define SLEEP_FENCE 3      /* Channel::announce_sleep */
#define WAKE_FENCE 4       /* EngineThread::notify_clients */
#define INPUT_RELEASE 5    /* Channel::submit */
#define DECISION_RELEASE 6 /* Publisher::publish_indexes, and Rings::deliver */
#define ROOM_BELL 7        /* Channel::must_ring_for_room */
#define LAST_ROUND 8       /* Scheduler::serve */
#define OWED_ROUND 9       /* EngineThread::while_paused */
#define HEAD_FIRST 10      /* inputs.head moves before decisions.tail */
#define SYNC_FIRST 11      /* A commit finishes before its decisions are released. */
#define TAIL_FIRST 12      /* EngineThread::notify_clients notes the tail before it fences. */
#define HEAD_RELEASE 13    /* Never taken out: what it orders is a load. */
#define DOZE_FENCE 14      /* EngineThread::announce_doze */
#define DOZE_BELL 15       /* Channel::must_ring_for_sleep */
#define KEPT_BELL 16       /* EngineThread::answer_doorbells keeps it for the next launch. */

#include "memory.pml"

/* Enough to fill each ring and wrap it. With a doze, that would be over 20 million states. */
#define INPUTS (SLOTS + 1 - DOZE)
#define AMPLE_ROOM 1
#define WANTS_ROOM 1
#define ANY_BITS 255

#if RECORDS
#define write_slot(buffer, word, value) store(buffer, word, value)
#else
#define write_slot(buffer, word, value) skip
#endif

chan client_stores = STORE_BUFFER;
chan team_stores = STORE_BUFFER;
#if GPU
chan host_stores = STORE_BUFFER;
#else
#define host_stores team_stores
#endif

/* Passed through the socket or under EngineThread's mutex. */
bool has_bell, is_rung, is_running, is_pausing, owes_round;
#if DOZE
bool has_doorbell; /* Still in the socket. */
#else
#define has_doorbell is_rung
#endif
/* The daemon's private memory. Each input gets one decision, so one count serves both rings. */
byte stepped, logged, committing, on_disk, released, woken_from, tended_tail;
bool is_launched;

/* ---- client/channel.cpp, and agentgpu_wait ---- */

inline ring_if_parked(wanted_bits) {
  fence(client_stores, RING_FENCE);
  if
  :: d_step { (memory[PARKED] & wanted_bits) != 0 && memory[PARKED] != rung_for -> rung_for = memory[PARKED] }
     d_step { system_call(client_stores) -> has_doorbell = true }
  :: (memory[PARKED] & wanted_bits) == 0 || memory[PARKED] == rung_for
  fi
}

inline submit() {
  d_step { is_full = input_tail - memory[INPUT_HEAD] == SLOTS }
  if
  :: is_full
  :: else ->
     write_slot(client_stores, INPUT(input_tail), input_tail + 1);
     atomic { input_tail++; release(client_stores, INPUT_TAIL, input_tail, INPUT_RELEASE) }
     ring_if_parked(ANY_BITS)
  fi
}

/* It may stop short of the tail, as a poll with little capacity does. */
inline poll() {
  d_step {
    memory[DECISION_TAIL] != decision_head ->
    assert(!RECORDS || memory[DECISION(decision_head)] == decision_head + 1);
    assert(!DURABLE || decision_head < on_disk);
    decision_head++;
    is_full = false
  }
  release(client_stores, DECISION_HEAD, decision_head, HEAD_RELEASE);
#if WITHOUT != ROOM_BELL
  ring_if_parked(WANTS_ROOM)
#endif
}

inline sleep() {
  has_bell = false;
  atomic { store(client_stores, SLEEPS, sleeps + 1); sleeps++ }
  fence(client_stores, SLEEP_FENCE);
  if
  :: memory[DECISION_TAIL] == decision_head ->
#if DOZE && WITHOUT != DOZE_BELL
     d_step { has_doorbell = has_doorbell || memory[DOZING] }
#endif
     has_bell
  :: else
  fi
}

/* After a full ring it waits for a decision, as the library tells it to. */
proctype client() {
  byte input_tail, decision_head, rung_for, sleeps;
  bool is_full;
  do
  :: input_tail < INPUTS && !is_full -> submit()
  :: poll()
  :: !RECORDS && (decision_head < input_tail || is_full) && memory[DECISION_TAIL] == decision_head -> sleep()
  :: decision_head == INPUTS -> break
  od
}

/* ---- daemon/engine/engine_thread.cpp, core/durable/committer.cpp and core/client.cpp ---- */

/* Moves one client's rings on from `released` to `until`. */
inline publish(buffer, until) {
  do
  :: atomic { released < until -> write_slot(buffer, DECISION(released), released + 1); released++ }
  :: released == until -> break
  od;
#if WITHOUT != HEAD_FIRST
  release(buffer, INPUT_HEAD, released, HEAD_RELEASE);
  release(buffer, DECISION_TAIL, released, DECISION_RELEASE)
#else
  release(buffer, DECISION_TAIL, released, DECISION_RELEASE);
  release(buffer, INPUT_HEAD, released, HEAD_RELEASE)
#endif
}

/* A thread sees its own stores at once. */
#define DECISION_TAIL_AT_HOST (GPU && !DURABLE -> memory[DECISION_TAIL] : released)

#define NEWS_AT_HOST (DURABLE -> logged : (GPU -> memory[NEWS] : released))

inline wake_if_asleep() {
  seen_sleeps = memory[SLEEPS];
  if
  :: seen_sleeps != woken_from && DECISION_TAIL_AT_HOST != memory[DECISION_HEAD] ->
     d_step { system_call(host_stores) -> woken_from = seen_sleeps; has_bell = true; seen_sleeps = 0 }
  :: d_step { seen_sleeps == woken_from || DECISION_TAIL_AT_HOST == memory[DECISION_HEAD] -> seen_sleeps = 0 }
  fi
}

inline notify_clients() {
  if
  :: !RECORDS && tended_tail != NEWS_AT_HOST ->
     tended_tail = DECISION_TAIL_AT_HOST;
     fence(host_stores, WAKE_FENCE);
     wake_if_asleep();
#if WITHOUT == TAIL_FIRST
     tended_tail = DECISION_TAIL_AT_HOST
#endif
  :: else
  fi
}

inline finish_commit() {
#if WITHOUT != SYNC_FIRST
  on_disk = committing;
#endif
  publish(host_stores, committing);
  on_disk = committing;
  notify_clients()
}

/* One commit is in flight at a time, and takes as long as it likes. */
inline watch(may_have_decided) {
#if DURABLE
  if
  :: committing > on_disk -> finish_commit()
  :: skip
  fi;
  d_step { committing = (committing == on_disk -> logged : committing) }
#else
  if
  :: may_have_decided -> notify_clients()
  :: else
  fi
#endif
}

/* The flag skips the store buffer where it can, which saves most of the states. */
inline doze() {
#if WITHOUT == DOZE_FENCE
  store(host_stores, DOZING, 1);
#else
  memory[DOZING] = 1;
#endif
  if
  :: memory[SLEEPS] == woken_from ->
end_doze:
     d_step { has_doorbell -> has_doorbell = false; is_rung = WITHOUT != KEPT_BELL; memory[DOZING] = 0 }
  :: d_step { memory[SLEEPS] != woken_from -> memory[DOZING] = 0 }
  fi
}

inline commit_the_rest() {
  do
  :: committing > on_disk -> finish_commit()
  :: d_step { committing == on_disk && logged > on_disk -> committing = logged }
  :: logged == on_disk -> break
  od
}

/* ---- device/scheduler.hpp ---- */

#define known_room (SLOTS - (stepped - decision_head))

inline round() {
  stop_requested = is_pausing;
  input_tail = memory[INPUT_TAIL];
  d_step { decision_head = (known_room < AMPLE_ROOM -> memory[DECISION_HEAD] : decision_head) }
  d_step {
    made_progress = false;
    do
    :: stepped < input_tail && known_room > 0 ->
       assert(!RECORDS || memory[INPUT(stepped)] == stepped + 1);
       stepped++;
       made_progress = true
    :: else -> break
    od;
    input_tail = 0;
    logged = (DURABLE -> stepped : 0)
  }
#if !DURABLE
  if
  :: made_progress -> publish(team_stores, stepped);
#if GPU && !RECORDS
     store(team_stores, NEWS, stepped)
#endif
  :: else
  fi
#endif
}

inline serve() {
  store(team_stores, PARKED, 0);
  do
  :: round();
#if !GPU
     watch(made_progress);
#endif
     if
     :: stop_requested || (is_parking && !made_progress) -> break
     :: atomic { !stop_requested && is_parking && made_progress -> store(team_stores, PARKED, 0); is_parking = false }
     :: !stop_requested && !is_parking /* The quiet spell isn't over. */
     :: atomic {
          !RECORDS && !stop_requested && !is_parking && !made_progress ->
          store(team_stores, PARKED, (parkings + 1) << 1 | (known_room < AMPLE_ROOM -> WANTS_ROOM : 0));
          parkings++;
          is_parking = true
        }
        fence(team_stores, PARK_FENCE);
#if WITHOUT == LAST_ROUND
        break
#endif
     fi
  od;
  atomic { is_parking = false; made_progress = false; stop_requested = false }
}

#define TEAM_STATE byte input_tail, decision_head, parkings; bool made_progress, is_parking, stop_requested

#if GPU
proctype kernel() {
  TEAM_STATE;
end:
  do
  :: is_launched -> serve(); d_step { system_call(team_stores) -> is_launched = false }
  od
}
#endif

proctype engine_thread() {
  byte seen_sleeps;
#if !GPU
  TEAM_STATE;
#endif
end:
  do
  :: d_step {
       owes_round || ((is_rung || has_doorbell) && !is_pausing) ->
       has_doorbell = false; is_rung = false; owes_round = false; is_running = true; is_launched = GPU
     }
#if GPU
     do
     :: is_launched -> watch(true)
#if DOZE
     :: is_launched -> watch(true); doze()
#endif
     :: else -> watch(true); break
     od;
#else
     serve();
#endif
     commit_the_rest();
     is_running = false
  od
}

/* The socket loop pauses the engine once, at any time, as for another client's attach. */
proctype socket_loop() {
  is_pausing = true;
  d_step { !is_running && !owes_round -> is_pausing = false; owes_round = WITHOUT != OWED_ROUND }
}

init {
  atomic {
    owes_round = true; /* To this client's own attach. */
    run drain(client_stores);
    run drain(team_stores);
#if GPU
    run drain(host_stores);
    run kernel();
#endif
    run engine_thread();
#if PAUSE
    run socket_loop();
#endif
    run client()
  }
}
