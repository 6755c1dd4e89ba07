/* libagentgpu: submit inputs to agentgpud and read its decisions.
 *
 * A client belongs to one thread at a time. While a daemon serves it, submit and poll never allocate,
 * and make a system call only to wake an engine that has parked or to check on a durable daemon that has
 * been silent for 20 ms. Submit reads CLOCK_MONOTONIC up to once a millisecond and shard, for the daemon's
 * latency figures.
 *
 * A client of a durable daemon rides out its restarts, for up to $AGENTGPU_RECONNECT_MS (30000) each.
 * In a cluster, that also covers takeovers and outages of the database, and the default is an hour.
 * In a forked child, its first use makes it a new client, which has nothing of the parent's but the names. */
#ifndef AGENTGPU_AGENTGPU_H
#define AGENTGPU_AGENTGPU_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define AGENTGPU_API __attribute__((visibility("default")))

/* A function that fails returns one of these; agentgpu_last_error() then gives the cause. */
enum {
  AGENTGPU_ERROR_INVALID = -1,   /* An argument, key or program can't be used. */
  AGENTGPU_ERROR_NO_DAEMON = -2, /* Nothing answers at the socket. A later call may succeed. */
  AGENTGPU_ERROR_VERSION = -3,   /* The daemon has another version of the rings or the requests. */
  AGENTGPU_ERROR_FULL = -4,      /* The input ring, or a limit or quota of the daemon. */
  AGENTGPU_ERROR_CLOSED = -5,    /* No daemon will serve this client again. */
  AGENTGPU_ERROR_SYSTEM = -6
};

typedef struct agentgpu_client agentgpu_client;
typedef struct agentgpu_finder agentgpu_finder;

/* The number of a name that a loaded program uses. It holds for the client's life. 0 is none. */
typedef uint16_t agentgpu_name;

/* Stands for a session's key; see agentgpu_session_of(). */
typedef struct agentgpu_session {
  uint64_t low, high;
} agentgpu_session;

typedef struct agentgpu_value {
  agentgpu_name name;
  int64_t value;
} agentgpu_value;

enum {
  AGENTGPU_OPEN = 1,
  AGENTGPU_EVENT,
  AGENTGPU_RESUME,
  AGENTGPU_CLOSE,
  AGENTGPU_INSPECT,
  /* Makes this client a worker of queue `name`, which holds up to `index` copies of calls (0 to 65535).
   * It names no session. A client serves one queue, and may change its capacity. */
  AGENTGPU_SERVE,
  /* The next two are IGNORED unless you own the session.
   * Leaves the session without an owner. If `call` is not 0, nobody has started that call or a later one,
   * so the next owner does not get it as REDELIVERED. */
  AGENTGPU_DISOWN = 11,
  /* Says that the call `call` only waits for someone else, such as a person. The session is then no orphan
   * until it enters a state or is resumed. Any other `call` takes that back. */
  AGENTGPU_IDLE
};

enum {
  AGENTGPU_KEEP = 1,         /* With OPEN: keep the session, once final, until it is closed. */
  AGENTGPU_HAS_SEQ = 2,      /* With EVENT: `seq` is set. */
  AGENTGPU_IF_OWNERLESS = 8, /* With RESUME: it is IGNORED if another client owns the session. */
  AGENTGPU_CHILD = 16, /* With OPEN: it is part of work under way, so a daemon that drains lets it in. */
  /* With OPEN or RESUME: if another client closes the session, you get a notice whose state is 0. */
  AGENTGPU_TELL_CLOSE = 64
};

/* Start from all zeros. */
typedef struct agentgpu_input {
  agentgpu_session session;
  uint64_t run; /* If not 0, the input is stale for any other run of the key. */
  int64_t seq;
  const agentgpu_value* values; /* An event's fields, or the vars that an open overrides. */
  const char* key;              /* With OPEN, optional: the text of `session`, for workers and listings. */
  uint32_t key_bytes;
  uint32_t value_count;
  uint32_t tag;       /* Yours; it comes back in the decision. */
  uint32_t call;      /* The call that this event answers, or 0. */
  uint32_t index;     /* Which copy of it. */
  agentgpu_name name; /* The event, the program to open, or the queue to serve. */
  uint8_t kind;
  uint8_t flags;
} agentgpu_input;

enum {
  AGENTGPU_APPLIED,
  AGENTGPU_TIMER,
  AGENTGPU_DUPLICATE,
  AGENTGPU_STALE,
  AGENTGPU_IGNORED,
  AGENTGPU_REFUSED
};

enum {
  AGENTGPU_REASON_NONE,
  /* Why an input was refused. */
  AGENTGPU_REASON_MALFORMED,
  AGENTGPU_REASON_NO_SESSION,
  AGENTGPU_REASON_UNKNOWN_PROGRAM,
  AGENTGPU_REASON_UNKNOWN_EVENT,
  AGENTGPU_REASON_UNKNOWN_FIELD,
  AGENTGPU_REASON_UNKNOWN_VAR,
  AGENTGPU_REASON_INDEX_OUT_OF_RANGE,
  AGENTGPU_REASON_TABLE_FULL,
  AGENTGPU_REASON_OVER_QUOTA,
  AGENTGPU_REASON_UNKNOWN_QUEUE,
  AGENTGPU_REASON_OTHER_QUEUE, /* The client already serves another. */
  /* Why a session is in the state `faulted`. */
  AGENTGPU_REASON_TOO_MANY_MOVES,
  AGENTGPU_REASON_TOO_MANY_COPIES,
  AGENTGPU_REASON_TOO_MANY_CALLS,
  /* Why else an open may be refused. */
  AGENTGPU_REASON_DRAINING,
  AGENTGPU_REASON_NOT_SHARED = AGENTGPU_REASON_DRAINING + 2 /* A claim's key lacks "agentgpu/shared/". */
};

enum {
  AGENTGPU_NOTICE = 1,         /* Answers no input: a timer or another client moved your session. */
  AGENTGPU_FINAL = 2,          /* The session is over. */
  AGENTGPU_CALL = 4,           /* `call`, `effect` and `count` are set; `values` are the args. */
  AGENTGPU_RESULT = 8,         /* `values` are the session's result. */
  AGENTGPU_ELSEWHERE = 16,     /* The call is for the owner or a queue, not for you. */
  AGENTGPU_REDELIVERED = 32,   /* Someone may have received the call before. */
  AGENTGPU_OPEN_INDEXES = 128, /* Only the copies in `open_indexes` are for you to answer. */
  AGENTGPU_WORK = 1024,        /* A notice from the queue that you serve: copy `index` of the call. */
  AGENTGPU_OWNED = 2048,       /* Of a listed session: some client owns it. */
  AGENTGPU_REPORT = 4096,      /* `values` are the state's report. */
  AGENTGPU_OVERFLOW = 32768    /* Of a close notice: others may be missing, so inspect your sessions. */
};

/* The answer to AGENTGPU_INSPECT, beyond what a decision holds. */
typedef struct agentgpu_inspection {
  int64_t age_ms;
  int64_t timeout_in_ms; /* -1 if that timer is not running. */
  int64_t deadline_in_ms;
  int64_t seq; /* The last one applied, if `has_seq`. */
  const agentgpu_value* vars;
  uint32_t var_count;
  uint32_t version;
  agentgpu_name program;
  agentgpu_name queue; /* Of the state's call. */
  uint8_t has_seq, kept, owned, idle;
} agentgpu_inspection;

typedef struct agentgpu_decision {
  agentgpu_session session;
  uint64_t run;
  uint32_t tag; /* The input's. A notice has that of your open or resume of the session; work has 0. */
  uint32_t call;
  uint16_t count;
  uint16_t flags;
  agentgpu_name state; /* 0 for a refusal or a close. */
  agentgpu_name effect;
  agentgpu_name subject; /* The unknown name in a refusal. */
  uint8_t status;
  uint8_t reason;
  uint32_t value_count;
  agentgpu_name value_names[8];
  const agentgpu_inspection* inspection; /* Or NULL. Valid until the next poll or wait. */
  /* These five are 0 but with AGENTGPU_WORK. */
  const char* key; /* Ends in a zero byte; empty if the open gave none. Valid until the next poll or wait. */
  uint16_t key_bytes;
  uint16_t index;
  agentgpu_name program;
  uint32_t version;
  int64_t values[8];
  uint64_t open_indexes[4]; /* Copy i is bit i % 64 of word i / 64. */
} agentgpu_decision;

typedef struct agentgpu_loaded {
  char program[64];
  uint32_t version;
  uint32_t is_new; /* 0 if the newest version was already this program. */
} agentgpu_loaded;

enum { AGENTGPU_LIST_OWNERLESS = 1 };

/* The texts end in a zero byte, and are valid until the callback returns. */
typedef struct agentgpu_listed {
  agentgpu_session session;
  uint64_t run;
  const char* key; /* Empty if the open gave none. */
  const char* program;
  const char* state;
  uint32_t key_bytes;
  uint32_t version;
  uint8_t is_final, is_owned;
} agentgpu_listed;

/* Returns 0 for more, and anything else to end the listing. */
typedef int (*agentgpu_list_callback)(const agentgpu_listed* session, void* context);

/* The cause of this thread's last failure. */
AGENTGPU_API const char* agentgpu_last_error(void);
AGENTGPU_API const char* agentgpu_status_text(int status);
AGENTGPU_API const char* agentgpu_reason_text(int reason);

/* A NULL socket means $AGENTGPU_SOCKET, else the run-time folder's. These three return 0 or an error. */
AGENTGPU_API int agentgpu_connect(const char* socket, agentgpu_client** client);
/* `file` names the text in error messages. `loaded` may be NULL. */
AGENTGPU_API int agentgpu_load(const char* socket, const char* file, const char* text, size_t text_bytes,
                               agentgpu_loaded* loaded);
/* The same, but a program of that name that is loaded already stays the current one. */
AGENTGPU_API int agentgpu_load_if_absent(const char* socket, const char* file, const char* text,
                                         size_t text_bytes, agentgpu_loaded* loaded);
/* Calls back for each session of your namespace, in no order, on a connection of its own. One that opens
 * or goes meanwhile may be left out. Fails with AGENTGPU_ERROR_CLOSED if the daemon stops before the end. */
AGENTGPU_API int agentgpu_list(const char* socket, unsigned flags, agentgpu_list_callback callback,
                               void* context);

/* An orphan is a session without an owner that needs one: it is final and kept, or it has an unanswered call
 * that is neither idle nor for a queue. A finder is a connection for listing them. It ends with its daemon.
 */
AGENTGPU_API int agentgpu_finder_connect(const char* socket, agentgpu_finder** finder);
/* Returns 1 if a session may have become an orphan since the last call, 0 if none has, or an error. It takes
 * no longer in a large table than in a small one. */
AGENTGPU_API int agentgpu_finder_has_news(agentgpu_finder* finder);
/* Calls back for each orphan, as agentgpu_list() does. */
AGENTGPU_API int agentgpu_finder_list(agentgpu_finder* finder, agentgpu_list_callback callback,
                                      void* context);
AGENTGPU_API void agentgpu_finder_disconnect(agentgpu_finder* finder);

/* What was submitted still takes effect, if a daemon is running. The client's sessions go on, without an
 * owner, and the work that it holds goes to other workers. */
AGENTGPU_API void agentgpu_disconnect(agentgpu_client* client);

/* A key is 1 to 200 bytes of UTF-8. Needs no daemon. Returns 0 or an error. */
AGENTGPU_API int agentgpu_session_of(const char* key, size_t key_bytes, agentgpu_session* session);

/* Returns 0, and sets the last error, if no loaded program uses the name. Look names up once, off the hot
 * path. */
AGENTGPU_API agentgpu_name agentgpu_find_name(agentgpu_client* client, const char* text);
/* Returns "" for a number that is no name. */
AGENTGPU_API const char* agentgpu_name_text(const agentgpu_client* client, agentgpu_name name);

/* Submits as many inputs, from the first, as are valid and fit, and returns how many. If not even
 * the first goes in, returns why. After AGENTGPU_ERROR_FULL, read decisions and submit again.
 * Every input gets one decision; those of one session come in order. */
AGENTGPU_API int agentgpu_submit(agentgpu_client* client, const agentgpu_input* inputs, size_t count);

/* How many shards the daemon has. With one, inputs for different sessions also take effect in order. */
AGENTGPU_API int agentgpu_shards(const agentgpu_client* client);

/* Reads up to `capacity` decisions. Returns how many, which may be 0, or an error. */
AGENTGPU_API int agentgpu_poll(agentgpu_client* client, agentgpu_decision* decisions, size_t capacity);
/* The same, but waits up to `timeout_ms` for the first one; without end if that is negative.
 * A signal does not end the wait. */
AGENTGPU_API int agentgpu_wait(agentgpu_client* client, agentgpu_decision* decisions, size_t capacity,
                               int timeout_ms);

/* For event loops. Before each sleep call agentgpu_arm(). If it returns 0, the descriptor becomes
 * readable when a poll has something to do. If it returns 1, poll and arm again. Either may return an error.
 * Don't read or close the descriptor. It stays the same across restarts; a forked child asks for its own. */
AGENTGPU_API int agentgpu_fd(agentgpu_client* client);
AGENTGPU_API int agentgpu_arm(agentgpu_client* client);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
