/* One tool_loop session from C. Start agentgpud and run `agentgpuctl load tool_loop` first. */
#include <agentgpu/agentgpu.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static int fail(agentgpu_client* client, const char* cause) {
  fprintf(stderr, "one_agent: %s\n", cause);
  agentgpu_disconnect(client);
  return 1;
}

int main(void) {
  agentgpu_client* client = NULL;
  if (agentgpu_connect(NULL, &client) < 0) return fail(client, agentgpu_last_error());

  const agentgpu_name call_model = agentgpu_find_name(client, "call_model");
  const agentgpu_name reply = agentgpu_find_name(client, "reply");
  const agentgpu_name result = agentgpu_find_name(client, "result");
  agentgpu_value fields[] = {{agentgpu_find_name(client, "tokens"), 120},
                             {agentgpu_find_name(client, "tool_calls"), 0}};

  const char* key = "one_agent";
  agentgpu_input input = {.kind = AGENTGPU_OPEN, .key = key, .key_bytes = (uint32_t)strlen(key)};
  input.name = agentgpu_find_name(client, "tool_loop");
  if (agentgpu_session_of(key, input.key_bytes, &input.session) < 0)
    return fail(client, agentgpu_last_error());

  agentgpu_decision decision;
  for (int replies = 0;;) {
    if (agentgpu_submit(client, &input, 1) < 0) return fail(client, agentgpu_last_error());
    const int count = agentgpu_wait(client, &decision, 1, 5000);
    if (count <= 0) return fail(client, count == 0 ? "no decision in 5 s" : agentgpu_last_error());
    if (decision.status == AGENTGPU_REFUSED) return fail(client, agentgpu_reason_text(decision.reason));
    if (!(decision.flags & AGENTGPU_CALL)) break;
    printf("call %" PRIu32 ": %s\n", decision.call, agentgpu_name_text(client, decision.effect));

    /* A real agent makes the call here. This model asks for one tool, twice, and then answers. */
    input = (agentgpu_input){
        .kind = AGENTGPU_EVENT, .session = input.session, .run = decision.run, .call = decision.call};
    input.name = decision.effect == call_model ? reply : result;
    if (decision.effect == call_model) {
      fields[1].value = ++replies <= 2 ? 1 : 0;
      input.values = fields;
      input.value_count = 2;
    }
  }

  printf("%s:", agentgpu_name_text(client, decision.state));
  for (uint32_t i = 0; i < decision.value_count; ++i) {
    printf(" %s=%" PRId64, agentgpu_name_text(client, decision.value_names[i]), decision.values[i]);
  }
  printf("\n");

  /* Frees the key for the next run. It takes effect although we don't wait for its decision. */
  input = (agentgpu_input){.kind = AGENTGPU_CLOSE, .session = input.session};
  if (agentgpu_submit(client, &input, 1) < 0) return fail(client, agentgpu_last_error());
  agentgpu_disconnect(client);
  return 0;
}
