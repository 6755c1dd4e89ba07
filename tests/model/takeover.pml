/* Three terms of leaders write one journal. Names are the code's.
 *
 * Nothing here rests on a clock: a term may take the lease at any moment, while the last one is paused or its
 * statement is on the way. Which machine has a term makes no difference. Assertions say that
 *   - a deposed leader commits nothing,
 *   - each block follows the one that its writer knew,
 *   - a new leader has every block that a machine has seen. If the database may lose commits, that machine
 *     notices it instead, however many terms it has missed.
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
#define NEXT_TERM 8     /* is_lost looks at the start of the term after the one that was seen, not of the latest. */
#define KNOWN_TERM 9    /* To is_lost, a term that the history lacks is a loss. */

#define TERMS 3
#define BLOCKS (3 - LOSS)

/* Block n, from 1, holds the term that wrote it. `first` has each term's first block, or 0. */
typedef Database {
  byte token, holder, length;
  byte block[BLOCKS + 1];
  byte first[TERMS + 1]
}
Database database, standby, blank;

/* Each term has one connection, with one statement at a time. */
mtype = { kNone, kSent, kInserted, kCommitted };
mtype statement[TERMS + 1] = kNone;
bool is_over[TERMS + 1];
byte token[TERMS + 1], number[TERMS + 1], follows[TERMS + 1];
byte terms_begun;

/* A machine, and what its clients have seen. */
byte followed, seen;
byte seen_block[BLOCKS + 1];

hidden byte i, next;

#define is_open(term) (statement[term] == kInserted)
#define is_any_open (is_open(1) || is_open(2) || is_open(3))

inline copy(to, from) {
  to.token = from.token; to.holder = from.holder; to.length = from.length;
  for (i : 1 .. BLOCKS) { to.block[i] = from.block[i] }
  for (i : 1 .. TERMS) { to.first[i] = from.first[i] }
}

/* ---- cluster/database/schema.cpp ---- */

#define passes_fence(term) (WITHOUT == FENCE || database.token == token[term])
#define has_last_row(term) (WITHOUT == LAST_ROW || database.length >= number[term] - 1)

/* It forgets what nobody will ask for, to save states. */
inline end_statement(term, outcome) {
  statement[term] = (is_over[term] -> kNone : outcome); number[term] = 0; follows[term] = 0
}

inline commit() {
  assert(database.holder == term);
  assert(database.block[number[term] - 1] == follows[term]);
  database.length = number[term];
  database.block[number[term]] = term;
  end_statement(term, kCommitted)
}

/* It goes on whether or not its client still waits. With LOSS a statement is one step, to save states. */
proctype backend(byte term) {
end:
  do
  :: d_step {
       statement[term] == kSent && !is_any_open ->
       if
       /* The primary key refuses a number that is taken. */
       :: passes_fence(term) && has_last_row(term) && number[term] > database.length ->
#if LOSS
          commit()
#else
          statement[term] = kInserted
#endif
       :: else -> end_statement(term, kNone)
       fi
     }
  :: d_step { is_open(term) -> commit() }
  /* The server crashes, or take_lease ends a backend that is in its way. */
  :: d_step { is_open(term) -> end_statement(term, kNone) }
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
  d_step { copy(database, standby); copy(standby, blank) }
}

/* ---- daemon/cluster/term.cpp, upstream.cpp and cluster/database/history.cpp ---- */

inline end_term() {
  is_over[term] = true;
  statement[term] = (statement[term] == kCommitted -> kNone : statement[term]);
  for (i : 1 .. BLOCKS) { known[i] = 0 }
  for (i : 1 .. TERMS) { history[i] = 0 }
  length = 0
}

inline recover() {
  d_step {
    length = database.length;
    for (i : 1 .. BLOCKS) { known[i] = database.block[i] }
  }
}

inline record_term() {
  if
  :: passes_fence(term) ->
     for (i : 1 .. TERMS) { history[i] = database.first[i] }
     database.first[term] = length + 1;
     history[term] = length + 1
  :: else -> end_term()
  fi
}

inline welcome() {
  next = term;
  for (i : followed + 1 .. term) { next = (i < next && history[i] > 0 && WITHOUT != NEXT_TERM -> i : next) }
  if
  :: followed > 0 && (history[followed] == 0 -> WITHOUT != KNOWN_TERM : seen >= history[next]) ->
     assert(LOSS);
     for (i : 1 .. BLOCKS) { seen_block[i] = 0 }
  :: else
  fi;
  for (i : 1 .. BLOCKS) { assert(seen_block[i] == 0 || known[i] == seen_block[i]) }
  followed = term;
  seen = 0
}

inline deliver() {
  length++;
  known[length] = term;
  if
  :: followed == term ->
     for (i : 1 .. length) { seen_block[i] = known[i] }
     seen = length
  :: else
  fi
}

proctype leader(byte term) {
  byte length;
  byte known[BLOCKS + 1], history[TERMS + 1];
#if WITHOUT == LEASE_FIRST
  recover();
  take_lease();
#else
  take_lease();
  recover();
#endif
  d_step { record_term() }
end:
  do
  :: d_step { !is_over[term] && followed != term && database.holder == term -> welcome() }
  :: d_step {
       !is_over[term] && length < BLOCKS ->
       statement[term] = kSent; number[term] = length + 1; follows[term] = known[length]
     }
     if
     :: d_step { statement[term] == kCommitted -> deliver(); statement[term] = kNone }
#if WITHOUT == IDLE
     :: d_step { is_open(term) -> deliver(); is_over[term] = true }
#endif
#if WITHOUT == STOP_IN_DOUBT
     :: d_step { statement[term] == kNone -> deliver() }
#endif
     /* The statement has failed, or its answer is late or lost. */
     :: d_step { end_term() }
     fi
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
