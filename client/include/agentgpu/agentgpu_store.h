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
  /* Removes `key` with all that it has. With a `number`, the row of its run stays for that many ms. */
  AGENTGPU_FORGET,
  AGENTGPU_EXPIRE, /* Has `key` forgotten in `number` ms, or never if that is 0. */
  /* Adds `number` to the sum of the key in `data`, and stores a receipt under `key` and `name`. If that is
   * there already, or `number` is 0, it changes nothing. It answers with the sum. */
  AGENTGPU_CHARGE,
  /* These two fill in the row of `key`'s run. `number` is the date in ms, or 0 for now. */
  AGENTGPU_BEGIN_RUN, /* `name` is the agent. */
  AGENTGPU_END_RUN    /* `name` is the ending, and `data` an agentgpu_usage. */
};

/* With FORGET: also rewrite the journal soon, so that the text of a closed session's key leaves it. */
enum { AGENTGPU_PURGE = 1 };

typedef struct agentgpu_usage {
  int64_t steps, tool_calls, input_tokens, output_tokens;
  double cost;
} agentgpu_usage;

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
  AGENTGPU_SUM         /* `number` is a CHARGE's sum. */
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

/* Returns 1 and names the daemon's state folder as stat(2) does, or 0 if the daemon keeps nothing. */
AGENTGPU_API int agentgpu_store_folder(const agentgpu_store* store, uint64_t* device, uint64_t* inode);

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
