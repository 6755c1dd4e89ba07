/* Carries out lines of "VERB KEY NAME BYTES" on the store, and answers each with a line. A payload is its
 * key, repeated to that length. `get` prints the length, or -1 if there is none, and fails on any other
 * content. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "agentgpu/agentgpu_store.h"

static uint8_t kind_of(const char* verb) {
  if (strcmp(verb, "put") == 0) return AGENTGPU_PUT;
  if (strcmp(verb, "get") == 0) return AGENTGPU_GET;
  return strcmp(verb, "forget") == 0 ? AGENTGPU_FORGET : AGENTGPU_BEGIN_RUN;
}

static int repeats(const agentgpu_answer* answer, const char* key, size_t key_bytes) {
  for (size_t at = 0; at < answer->data_bytes; ++at) {
    if (((const char*)answer->data)[at] != key[at % key_bytes]) return 0;
  }
  return 1;
}

int main(void) {
  agentgpu_store* store = NULL;
  if (agentgpu_store_connect(NULL, NULL, &store) < 0) return 1;
  char verb[16];
  char key[64];
  char name[64];
  char length[16];
  while (scanf("%15s %63s %63s %15s", verb, key, name, length) == 4) {
    agentgpu_request request = {.key = key, .name = name, .kind = kind_of(verb)};
    request.key_bytes = strlen(key);
    request.name_bytes = strlen(name);
    request.data_bytes = strtoul(length, NULL, 10);
    char* const data = malloc(request.data_bytes + 1);
    if (data == NULL) return 1;
    for (size_t at = 0; at < request.data_bytes; ++at) data[at] = key[at % request.key_bytes];
    request.data = data;
    const int submitted = agentgpu_store_submit(store, &request, 1);
    free(data);

    agentgpu_answers found;
    if (submitted < 0 || agentgpu_store_wait(store, -1, &found) < 0) return 1;
    if (found.count > 0 && !repeats(found.answers, key, request.key_bytes)) return 2;
    printf("%ld\n", found.count > 0 ? (long)found.answers->data_bytes : -1L);
    fflush(stdout);
  }
  agentgpu_store_disconnect(store);
  return 0;
}
