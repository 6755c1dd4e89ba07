/* A leader evicts a client that is alive, and gives its session to another. Names are the code's.
 *
 * There are two terms. Frames take any time or never come, and every thread may be paused for any time, but
 * all clocks run at one rate. Assertions say that
 *   - the client's trust has ended when its session goes to another,
 *   - no payload of the client's is stored after one of the new owner's.
 *
 * check.sh sets these:
 *   PAYLOADS  The client writes payloads and time stands still. Otherwise it is the other way round.
 *   WITHOUT   One of the following precautions, to show that the model fails without it. */

#define NOTHING 0
#define MARGIN 1        /* Timing::trust_ns is shorter than the periods before an eviction. */
#define STAMP 2         /* Trust runs from when the machine sent a stamp, and not from when it came back. */
#define IS_HELD 3       /* PeerServer::admit: a leader sends nothing once its lease may have ended. */
#define ASKED_FIRST 4   /* Election::renew counts the lease from before it asked. */
#define LATE_VOUCH 5    /* RelayedClient::vouch fails once the client has been found silent. */
#define STORE_FENCE 6   /* The SQL function write_store */
#define DISMISS_FIRST 7 /* Server::dismiss tells the store before the engine. */
#define INBOX_LAST 8    /* StoreServer::take_turn reads its inbox after the frames. */
#define KNOWN_CLIENT 9  /* Requests::open_store */

/* In ticks. */
#define LEASE 2
#define TRUST (WITHOUT == MARGIN -> 5 : 3)
#define EVICTION_PERIODS 4
#define OLD 6 /* The age of a stamp that is of no use, or of none. */

/* Terms are 0 and 1. */
bit holder;
byte lease_left = LEASE;
byte held_left[2] = LEASE;
byte renewal_age = OLD;
bool is_renewed;

/* The ages of stamps: on their way to a leader, as it last had them, and on their way back. */
byte sent_age = OLD, returning_age = OLD;
byte last_age[2] = OLD;
byte trust_left;

byte unvouched[2];
bool is_period_due[2];
bool is_silent[2], is_dropped[2];
bool is_given_away; /* The journal has the client's departure. */

/* The store of each term. */
bool is_connected[2], is_dismissal_posted[2];
bool has_new_payload;

#define has_begun(term) (term <= holder)
#define age(stamp) stamp = (stamp < OLD -> stamp + 1 : OLD)
#define run_down(left) left = (left > 0 -> left - 1 : 0)

proctype clock() {
  do
  :: d_step {
       run_down(lease_left); run_down(held_left[0]); run_down(trust_left);
       age(renewal_age); age(sent_age); age(returning_age); age(last_age[0]); age(last_age[1]);
       is_period_due[0] = true; is_period_due[1] = true
     }
  od
}

/* ---- daemon/cluster/election.cpp. The second term keeps its lease. ---- */

proctype elections() {
end:
  do
  :: d_step { !PAYLOADS && held_left[0] > 0 && renewal_age == OLD && !is_renewed -> renewal_age = 0 }
  :: d_step { renewal_age < OLD && !is_renewed && holder == 0 -> lease_left = LEASE; is_renewed = true }
  :: d_step {
       is_renewed ->
       held_left[0] = (WITHOUT == ASKED_FIRST -> LEASE : (renewal_age < LEASE -> LEASE - renewal_age : 0));
       renewal_age = OLD; is_renewed = false
     }
  :: d_step {
       holder == 0 && (PAYLOADS || lease_left == 0) ->
       holder = 1; is_silent[1] = is_given_away; is_dropped[1] = is_given_away
     }
  od
}

/* ---- daemon/cluster/client_rings.cpp and relayed_client.cpp ---- */

proctype machine() {
  do
  :: sent_age = 0
  :: d_step {
       returning_age < OLD ->
       trust_left = (WITHOUT == STAMP -> TRUST : (returning_age < TRUST -> TRUST - returning_age : 0));
       returning_age = OLD;
       assert(!is_given_away || trust_left == 0)
     }
  od
}

proctype stand_in(bit term) {
end:
  do
  :: d_step {
       has_begun(term) && sent_age < OLD && !is_dropped[term] && (WITHOUT == LATE_VOUCH || !is_silent[term]) ->
       unvouched[term] = 0; last_age[term] = sent_age; sent_age = OLD
     }
  :: d_step {
       last_age[term] < OLD && !is_dropped[term] && (WITHOUT == IS_HELD || held_left[term] > 0) ->
       returning_age = last_age[term]
     }
  od
}

/* ---- daemon/cluster/roster.cpp and daemon/socket/server.cpp ---- */

inline dismiss() { is_dismissal_posted[term] = true }

/* The journal's fence refuses it after a takeover. */
inline detach() {
  d_step {
    is_given_away = is_given_away || holder == term;
    assert(!is_given_away || trust_left == 0)
  }
}

/* The store is told and the engine is paused between two requests, so `is_dropped` stands for both. */
proctype roster(bit term) {
end:
  do
  :: d_step {
       has_begun(term) && !is_silent[term] && (PAYLOADS || is_period_due[term]) ->
       is_period_due[term] = false;
       unvouched[term]++;
       is_silent[term] = PAYLOADS || unvouched[term] > EVICTION_PERIODS
     }
  :: is_silent[term] && !is_dropped[term] -> break
  od;
  is_dropped[term] = true;
#if WITHOUT == DISMISS_FIRST
  detach();
  dismiss()
#else
  dismiss();
  detach()
#endif
}

/* ---- daemon/storage/store_server.cpp ---- */

inline read_inbox() {
  d_step { is_connected[term] = is_connected[term] && !is_dismissal_posted[term]; is_dismissal_posted[term] = false }
}

/* The client keeps connecting, and always has a frame on its way. So has the new owner, once it is that. */
proctype store(bit term) {
  bool has_old_frame, has_new_frame;
end_begun:
  has_begun(term);
  do
  :: d_step { WITHOUT == KNOWN_CLIENT || !is_dropped[term] -> is_connected[term] = true }
  :: skip;
#if WITHOUT == INBOX_LAST
     read_inbox();
#endif
     if
     :: has_new_frame = is_given_away
     :: has_new_frame = false
     fi;
#if WITHOUT != INBOX_LAST
     read_inbox();
#endif
     has_old_frame = is_connected[term];
     d_step {
       if
       :: holder == term || WITHOUT == STORE_FENCE ->
          has_new_payload = has_new_payload || has_new_frame;
          assert(!(has_old_frame && has_new_payload))
       :: else
       fi;
       has_old_frame = false; has_new_frame = false
     }
  od
}

init {
  atomic {
    run elections();
    run roster(0); run roster(1);
#if PAYLOADS
    run store(0); run store(1)
#else
    run clock(); run machine(); run stand_in(0); run stand_in(1)
#endif
  }
}
