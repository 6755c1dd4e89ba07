/* libagentgpu's way to the payloads that agentgpud keeps beside its journal: data by key and name, in the
 * caller's namespace. docs/building/payloads.md is the manual.
 *
 * A store handle belongs to one thread at a time, and has one batch of requests under way. A forked child
 * makes its own. */
#ifndef AGENTGPU_AGENTGPU_STORE_H
#define AGENTGPU_AGENTGPU_STORE_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */
#include "agentgpu/agentgpu.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct agentgpu_store agentgpu_store;

enum {
  AGENTGPU_PUT = 1, /* Stores `data` under `key` and `name`, in place of what is there. */
  AGENTGPU_ADD,     /* The same, unless something is there. Of several that try, one succeeds. */
  AGENTGPU_GET,     /* Reads one payload. */
  AGENTGPU_GET_ALL, /* Reads all of `key`'s, as they were at one moment. */
  /* Removes `key` with all that it has. With a `number`, its rows in the table of runs stay for that many ms,
   * or until a write needs their room in the quota. */
  AGENTGPU_FORGET,
  AGENTGPU_EXPIRE, /* Has `key` forgotten in `number` ms, or never if that is 0. */
  /* Adds `number` to the sum of the key in `data`, and stores a receipt under `key` and `name`. If that is
   * there already, or `number` is 0, it changes nothing. It answers with the sum. */
  AGENTGPU_CHARGE,
  /* These two fill in a row of the table of runs. `number` is the date in ms, or 0 for now. */
  /* `name` is the agent, and `data` is empty or an agentgpu_run_start. If the key's last row is of the same
   * turn, that one is under way again. */
  AGENTGPU_BEGIN_RUN,
  AGENTGPU_END_RUN, /* `name` is the ending, and `data` an agentgpu_run_end for the key's last row. */
  /* These two select rows by `key`, which may be empty, and by `data`, which is empty or an
   * agentgpu_run_filter. Others write meanwhile, so the rows are not of one moment. */
  AGENTGPU_LIST_RUNS, /* Answers with the newest `number` rows, or with all if that is 0. */
  AGENTGPU_SUM_RUNS,  /* Answers with a sum for each group. `number` is one of AGENTGPU_BY_*. */
  /* Takes no key. Has each key forgotten soon whose last row ended more than `number` ms ago. */
  AGENTGPU_FORGET_IDLE,
  AGENTGPU_TOUCH /* For FORGET_IDLE, `key` counts as if its last row had ended now. */
};

enum {
  /* With FORGET: also rewrite the journal soon, so that the text of a closed session's key leaves it. */
  AGENTGPU_PURGE = 1,
  /* With BEGIN_RUN: do nothing if the request before it is a write that has an answer, such as an ADD that
     lost. */
  AGENTGPU_IF_STORED = 8
};

enum { AGENTGPU_BY_AGENT, AGENTGPU_BY_ENDING, AGENTGPU_BY_LABEL /* `name` is the label's. */ };

/* The `flags` of a run. */
enum {
  AGENTGPU_ESTIMATED = 1, /* Its usage includes an estimate. */
  AGENTGPU_NESTED = 2     /* Its tokens and cost are also in those of the run that started it. */
};

typedef struct agentgpu_usage {
  int64_t steps, tool_calls, input_tokens, output_tokens;
  double cost;
} agentgpu_usage;

/* In `data`, each of the next five is followed by texts that end with a NUL. Labels are such texts, as in
 * "tenant\0acme\0user\0u7\0". There are up to 32, with up to 800 bytes in a name or a value. */

/* The labels follow. A key has a row for each turn. A run without turns has the turn 0. */
typedef struct agentgpu_run_start {
  int64_t turn;
} agentgpu_run_start;

/* A reason of up to 1,000 bytes may follow. It is left out if the namespace is at its quota. */
typedef struct agentgpu_run_end {
  int64_t turn;
  uint64_t flags;
  agentgpu_usage usage;
} agentgpu_run_end;

/* An agent, an ending and labels may follow. What is empty or 0 selects any row. */
typedef struct agentgpu_run_filter {
  int64_t since_ms; /* The row began at that date or later, */
  int64_t until_ms; /* and before this one. For the next page, give the last row's `began_ms` here, */
  int64_t until_id; /* and its `id` here. */
  int64_t is_under_way;
} agentgpu_run_filter;

/* The agent, the ending, the reason and the labels follow. A row that is under way has an empty ending. */
typedef struct agentgpu_run_row {
  int64_t id, turn, began_ms, ended_ms;
  uint64_t flags;
  agentgpu_usage usage;
} agentgpu_run_row;

/* The group's text follows, except for the rows that lack the label or the ending. */
typedef struct agentgpu_run_sum {
  int64_t runs, under_way;
  uint64_t flags;
  agentgpu_usage usage;  /* Without the tokens and the cost of nested runs, so that groups add up. */
  agentgpu_usage nested; /* Of the nested runs alone. */
} agentgpu_run_sum;

/* Start from all zeros. A key is as a session's, a name has up to 200 bytes, and data up to 256 MiB. */
typedef struct agentgpu_request {
  const char* key;
  const char* name;
  const void* data;
  size_t key_bytes, name_bytes, data_bytes;
  int64_t number;
  uint8_t kind;
  uint8_t flags;
} agentgpu_request;

enum {
  AGENTGPU_PAYLOAD,    /* `name` and `data` are one that a read has found. */
  AGENTGPU_EXISTS,     /* An ADD has stored nothing. */
  AGENTGPU_OVER_QUOTA, /* A write has stored nothing. Later ones of the batch may have. */
  AGENTGPU_SUM,        /* `number` is a CHARGE's sum. */
  AGENTGPU_RUN_ROW,    /* `name` is the key, and `data` an agentgpu_run_row. */
  AGENTGPU_RUN_SUM     /* `data` is an agentgpu_run_sum. */
};

/* A write that went as asked has no answer, nor has a read that found nothing. */
typedef struct agentgpu_answer {
  size_t request; /* Its place in the batch. */
  const char* name;
  const void* data;
  size_t name_bytes, data_bytes;
  int64_t number;
  uint8_t kind;
} agentgpu_answer;

typedef struct agentgpu_answers {
  const agentgpu_answer* answers; /* In the order of their requests. Valid until the next submit. */
  size_t count;
} agentgpu_answers;

/* `client` may be NULL. With a client of a durable daemon, the handle rides out restarts as that does, each
 * write takes effect once, and none takes effect after the client has left. Returns 0 or an error. */
AGENTGPU_API int agentgpu_store_connect(const char* socket, const agentgpu_client* client,
                                        agentgpu_store** store);
AGENTGPU_API void agentgpu_store_disconnect(agentgpu_store* store);

/* Returns 1 and names the daemon's state folder as stat(2) does, or 0 if the daemon keeps nothing. In a
 * cluster, the device is UINT64_MAX, and the inode names the cluster. */
AGENTGPU_API int agentgpu_store_folder(const agentgpu_store* store, uint64_t* device, uint64_t* inode);

/* Returns 1 if the daemon is in a cluster, or else 0. A cluster goes by its database's date, and the offset
 * is how far that was ahead of this machine's when the handle connected. */
AGENTGPU_API int agentgpu_store_cluster(const agentgpu_store* store, int64_t* date_offset_ns);

/* Copies the requests, and starts on them. They take effect in order, and a crash may leave only the first
 * ones done. Returns 0, or an error, and then has sent none. */
AGENTGPU_API int agentgpu_store_submit(agentgpu_store* store, const agentgpu_request* requests, size_t count);

/* Goes on with the batch for up to `timeout_ms`, or without end if that is negative. Returns 1 when it is
 * done and its writes are on disk, 0 if not yet, or an error. After AGENTGPU_ERROR_NO_DAEMON a later call may
 * succeed. */
AGENTGPU_API int agentgpu_store_wait(agentgpu_store* store, int timeout_ms, agentgpu_answers* answers);

/* For event loops: while a batch is under way, it is readable when a wait of 0 ms has something to do. */
AGENTGPU_API int agentgpu_store_fd(const agentgpu_store* store);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
