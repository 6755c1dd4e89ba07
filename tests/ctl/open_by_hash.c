/* open_by_hash KEY PROGRAM: opens a session as no command does, without its key's text. */
#include <agentgpu/agentgpu.h>
#include <string.h>

int main(int argc, char** argv) {
  agentgpu_client* client = NULL;
  agentgpu_input input = {.kind = AGENTGPU_OPEN};
  if (argc != 3 || agentgpu_session_of(argv[1], strlen(argv[1]), &input.session) < 0) return 2;
  if (agentgpu_connect(NULL, &client) < 0) return 3;
  input.name = agentgpu_find_name(client, argv[2]);
  agentgpu_decision decision;
  const int is_decided =
      agentgpu_submit(client, &input, 1) == 1 && agentgpu_wait(client, &decision, 1, -1) == 1;
  agentgpu_disconnect(client);
  return is_decided && decision.status == AGENTGPU_APPLIED ? 0 : 1;
}
