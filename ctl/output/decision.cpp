#include "ctl/output/decision.hpp"

namespace agentgpu::ctl {
namespace {

bool has(const Decision& decision, unsigned flag) { return (decision.flags & flag) != 0; }

Json call_json(const Decision& decision, const NameText& text) {
  Json call = Json::object();
  call.set("id", decision.call).set("effect", text(decision.effect)).set("count", decision.count);
  call.set("args", values_json(decision, text));
  if (has(decision, AGENTGPU_WORK)) {
    call.set("index", decision.index);
  } else if (has(decision, AGENTGPU_OPEN_INDEXES)) {
    call.set("open_indexes", open_indexes_json(decision));
  }
  if (has(decision, AGENTGPU_REDELIVERED)) call.set("redelivered", true);
  if (has(decision, AGENTGPU_ELSEWHERE)) call.set("elsewhere", true);
  return call;
}

}  // namespace

Json values_json(const Decision& decision, const NameText& text) {
  Json values = Json::object();
  for (uint32_t i = 0; i < decision.value_count; ++i) {
    values.set(text(decision.value_names[i]), decision.values[i]);
  }
  return values;
}

Json open_indexes_json(const Decision& decision) {
  Json indexes = Json::array();
  for (uint32_t i = 0; i < decision.count; ++i) {
    if ((decision.open_indexes[i / 64] >> (i % 64) & 1) != 0) indexes.push(i);
  }
  return indexes;
}

void add_outcome(Json& object, const Decision& decision, const NameText& text) {
  if (decision.state != 0) object.set("state", text(decision.state));
  if (has(decision, AGENTGPU_FINAL)) object.set("final", true);
  if (decision.reason != AGENTGPU_REASON_NONE) object.set("fault", agentgpu_reason_text(decision.reason));
  if (has(decision, AGENTGPU_CALL)) object.set("call", call_json(decision, text));
  if (has(decision, AGENTGPU_RESULT)) object.set("result", values_json(decision, text));
  if (has(decision, AGENTGPU_REPORT)) object.set("report", values_json(decision, text));
}

}  // namespace agentgpu::ctl
