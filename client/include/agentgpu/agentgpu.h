/* libagentgpu: submit inputs to agentgpud and read its decisions.
 *
 * A client belongs to one thread at a time, and to the process that connected it. Submit and poll
 * never allocate, and make a system call only to wake an engine that has parked. */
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
  AGENTGPU_ERROR_NO_DAEMON = -2, /* Nothing answers at the socket. */
  AGENTGPU_ERROR_VERSION = -3,   /* The daemon has another layout version. */
  AGENTGPU_ERROR_FULL = -4,      /* The input ring, or a limit of the daemon. */
  AGENTGPU_ERROR_CLOSED = -5,    /* The daemon has gone, or no longer serves this client. */
  AGENTGPU_ERROR_SYSTEM = -6
};

typedef struct agentgpu_client agentgpu_client;

/* The number of a name that a loaded program uses. It holds for the daemon's life. 0 is none. */
typedef uint16_t agentgpu_name;

/* Stands for a session's key; see agentgpu_session_of(). */
typedef struct agentgpu_session {
  uint64_t low, high;
} agentgpu_session;

typedef struct agentgpu_value {
  agentgpu_name name;
  int64_t value;
} agentgpu_value;

enum { AGENTGPU_OPEN = 1, AGENTGPU_EVENT, AGENTGPU_RESUME, AGENTGPU_CLOSE, AGENTGPU_INSPECT };

enum {
  AGENTGPU_KEEP = 1,   /* With OPEN: keep the session, once final, until it is closed. */
  AGENTGPU_HAS_SEQ = 2 /* With EVENT: `seq` is set. */
};

/* Start from all zeros. */
typedef struct agentgpu_input {
  agentgpu_session session;
  uint64_t run; /* If not 0, the input is stale for any other run of the key. */
  int64_t seq;
  const agentgpu_value* values; /* An event's fields, or the vars that an open overrides. */
  uint32_t value_count;
  uint32_t tag;       /* Yours; it comes back in the decision. */
  uint32_t call;      /* The call that this event answers, or 0. */
  uint32_t index;     /* Which copy of it. */
  agentgpu_name name; /* The event, or the program to open. */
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
  /* Why a session is in the state `faulted`. */
  AGENTGPU_REASON_TOO_MANY_MOVES,
  AGENTGPU_REASON_TOO_MANY_COPIES,
  AGENTGPU_REASON_TOO_MANY_CALLS
};

enum {
  AGENTGPU_NOTICE = 1,        /* Answers no input: a timer or another client moved your session. */
  AGENTGPU_FINAL = 2,         /* The session is over. */
  AGENTGPU_CALL = 4,          /* `call`, `effect` and `count` are set; `values` are the args. */
  AGENTGPU_RESULT = 8,        /* `values` are the session's result. */
  AGENTGPU_ELSEWHERE = 16,    /* The call is for the owner or a queue, not for you. */
  AGENTGPU_REDELIVERED = 32,  /* Someone may have received the call before. */
  AGENTGPU_OPEN_INDEXES = 128 /* Only the copies in `open_indexes` are awaited. */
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
  uint8_t has_seq, kept, owned;
} agentgpu_inspection;

typedef struct agentgpu_decision {
  agentgpu_session session;
  uint64_t run;
  uint32_t tag; /* The input's. A notice has that of the open or resume that made you the owner. */
  uint32_t call;
  uint16_t count;
  uint16_t flags;
  agentgpu_name state; /* 0 for a refusal or a close. */
  agentgpu_name effect;
  agentgpu_name subject; /* The unknown name in a refusal. */
  uint8_t status;
  uint8_t reason;
  uint32_t value_count;
  const agentgpu_name* value_names;      /* Valid until the client disconnects. */
  const agentgpu_inspection* inspection; /* Or NULL. Valid until the next poll or wait. */
  int64_t values[8];
  uint64_t open_indexes[4]; /* Copy i is bit i % 64 of word i / 64. */
} agentgpu_decision;

typedef struct agentgpu_loaded {
  char program[64];
  uint32_t version;
  uint32_t is_new; /* 0 if the newest version was already this program. */
} agentgpu_loaded;

/* The cause of this thread's last failure. */
AGENTGPU_API const char* agentgpu_last_error(void);
AGENTGPU_API const char* agentgpu_status_text(int status);
AGENTGPU_API const char* agentgpu_reason_text(int reason);

/* A NULL socket means $AGENTGPU_SOCKET, else the run-time folder's. These two return 0 or an error. */
AGENTGPU_API int agentgpu_connect(const char* socket, agentgpu_client** client);
/* `file` names the text in error messages. `loaded` may be NULL. */
AGENTGPU_API int agentgpu_load(const char* socket, const char* file, const char* text, size_t text_bytes,
                               agentgpu_loaded* loaded);

/* What was submitted still takes effect. The client's sessions go on, without an owner. */
AGENTGPU_API void agentgpu_disconnect(agentgpu_client* client);

/* A key is 1 to 200 bytes of UTF-8. Needs no daemon. Returns 0 or an error. */
AGENTGPU_API int agentgpu_session_of(const char* key, size_t key_bytes, agentgpu_session* session);

/* Returns 0 if no loaded program uses the name. Look names up once, off the hot path. */
AGENTGPU_API agentgpu_name agentgpu_find_name(agentgpu_client* client, const char* text);
/* Returns "" for a number that is no name. */
AGENTGPU_API const char* agentgpu_name_text(const agentgpu_client* client, agentgpu_name name);

/* Submits as many inputs, from the first, as are valid and fit, and returns how many. If not even
 * the first goes in, returns why. After AGENTGPU_ERROR_FULL, read decisions and submit again.
 * Every input gets one decision; those of one session come in order. */
AGENTGPU_API int agentgpu_submit(agentgpu_client* client, const agentgpu_input* inputs, size_t count);

/* Reads up to `capacity` decisions. Returns how many, which may be 0, or an error. */
AGENTGPU_API int agentgpu_poll(agentgpu_client* client, agentgpu_decision* decisions, size_t capacity);
/* The same, but waits up to `timeout_ms` for the first one; without end if that is negative.
 * A signal does not end the wait. */
AGENTGPU_API int agentgpu_wait(agentgpu_client* client, agentgpu_decision* decisions, size_t capacity,
                               int timeout_ms);

/* For event loops. Before each sleep call agentgpu_arm(). If it returns 0, the descriptor becomes
 * readable when there is a decision or the daemon goes. If it returns 1, poll and arm again.
 * Don't read or close the descriptor. */
AGENTGPU_API int agentgpu_fd(const agentgpu_client* client);
AGENTGPU_API int agentgpu_arm(agentgpu_client* client);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
