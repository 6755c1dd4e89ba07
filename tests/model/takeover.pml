/* Three terms of leaders write one journal. Names are the code's.
 *
 * Nothing here rests on a clock: a term may take the lease at any moment, while the last one is paused or its
 * statement is on the way. Which machine has a term makes no difference. Assertions say that
 *   - a deposed leader commits nothing,
 *   - each block follows the one that its writer knew,
 *   - a new leader has every block that a machine has seen. If the database may lose commits, that machine
 *     notices it instead, provided that it meets each leader that writes.
 *
 * check.sh sets these:
 *   LOSS     A standby falls behind, and takes the primary's place behind a pooler.
 *   WITHOUT  One of the following precautions, to show that the model fails without it. */

#define NOTHING 0
#define FENCE 1         /* The SQL function fence compares the token. */
#define KEY_SHARE 2     /* It locks that row until the commit. */
#define IDLE 3          /* Connection::read_results waits for the commit, and not only for the result. */
#define STOP_IN_DOUBT 4 /* A term ends when a commit has no answer. */
#define LEASE_FIRST 5   /* A term reads the journal only once it has the lease. */
#define RANDOM_TOKEN 6  /* Election::take_lease */
#define LAST_ROW 7      /* write_journal requires the row before its own. */
#define POSITIONS 8     /* PeerServer::serve_machine compares where it began with what the machine has seen. */

#define TERMS 3
#define BLOCKS (3 - LOSS)

/* Block n, from 1, holds the term that wrote it. */
typedef Database {
  byte token, holder, length;
  byte block[BLOCKS + 1]
}
Database database, standby;

/* Each term has one connection, with one statement at a time. */
mtype = { kNone, kSent, kInserted, kCommitted, kFailed };
mtype statement[TERMS + 1] = kNone;
bool has_result[TERMS + 1];
byte token[TERMS + 1], number[TERMS + 1], follows[TERMS + 1];
byte terms_begun;

/* A machine, and what its clients have seen. */
byte followed, seen;
byte seen_block[BLOCKS + 1];
bool has_missed_writes; /* Of a term that a loss has given the lease back to. */

hidden byte i;

#define is_open(term) (statement[term] == kInserted)
#define is_any_open (is_open(1) || is_open(2) || is_open(3))

inline copy(to, from) {
  to.token = from.token; to.holder = from.holder; to.length = from.length;
  for (i : 1 .. BLOCKS) { to.block[i] = from.block[i] }
}

inline abort_open_statements() {
  for (i : 1 .. TERMS) { statement[i] = (is_open(i) -> kFailed : statement[i]) }
}

/* ---- cluster/database/schema.cpp ---- */

#define passes_fence(term) (WITHOUT == FENCE || database.token == token[term])
#define has_last_row(term) (WITHOUT == LAST_ROW || database.length >= number[term] - 1)

/* It goes on whether or not its client still waits. */
proctype backend(byte term) {
end:
  do
  :: d_step {
       statement[term] == kSent && !is_any_open ->
       /* The primary key refuses a number that is taken. */
       has_result[term] = passes_fence(term) && has_last_row(term) && number[term] > database.length;
       statement[term] = (has_result[term] -> kInserted : kFailed)
     }
  :: d_step {
       is_open(term) ->
       assert(database.holder == term);
       assert(database.block[number[term] - 1] == follows[term]);
       has_missed_writes = has_missed_writes || followed > term;
       database.length = number[term];
       database.block[number[term]] = term;
       statement[term] = kCommitted
     }
  /* The server crashes, or take_lease ends a backend that is in its way. */
  :: d_step { is_open(term) -> statement[term] = kFailed }
  od
}

inline take_lease() {
  d_step {
    terms_begun == term - 1 && (WITHOUT == KEY_SHARE || !is_any_open) ->
    token[term] = (WITHOUT == RANDOM_TOKEN -> database.token + 1 : term);
    database.token = token[term];
    database.holder = term;
    terms_begun++
  }
}

proctype failover() {
  d_step { copy(standby, database) }
  d_step { abort_open_statements(); copy(database, standby) }
}

/* ---- daemon/cluster/term.cpp, peer_server.cpp and upstream.cpp ---- */

inline recover() {
  d_step {
    length = database.length;
    for (i : 1 .. BLOCKS) { known[i] = database.block[i] }
  }
}

/* The machine never goes back to an earlier term. */
inline welcome() {
  if
  :: followed < term ->
     followed = term;
     if
     :: seen > length && WITHOUT != POSITIONS -> assert(LOSS); seen = 0
     :: else
     fi;
     for (i : 1 .. seen) { assert(known[i] == seen_block[i] || (LOSS && has_missed_writes)) }
  :: else
  fi
}

inline deliver() {
  length++;
  known[length] = term;
  if
  :: followed == term ->
     seen = length;
     for (i : 1 .. length) { seen_block[i] = known[i] }
  :: else
  fi
}

proctype leader(byte term) {
  byte length;
  byte known[BLOCKS + 1];
#if WITHOUT == LEASE_FIRST
  recover();
  take_lease();
#else
  take_lease();
  recover();
#endif
  d_step { welcome() }
  do
  :: d_step {
       length < BLOCKS ->
       statement[term] = kSent; has_result[term] = false; number[term] = length + 1; follows[term] = known[length]
     }
     if
     :: d_step { statement[term] == kCommitted || (WITHOUT == IDLE && has_result[term]) -> deliver() }
        statement[term] != kInserted
     /* The statement has failed, or its answer is late or lost. */
     :: WITHOUT != STOP_IN_DOUBT -> break
     :: d_step { WITHOUT == STOP_IN_DOUBT && !is_open(term) -> deliver() }
     fi
  :: break
  od
}

init {
  byte term;
  atomic {
    for (term : 1 .. TERMS) { run backend(term); run leader(term) }
#if LOSS
    run failover()
#endif
  }
}
