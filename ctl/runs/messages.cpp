#include "ctl/runs/messages.hpp"

#include "ctl/runs/spans.hpp"

namespace agentgpu::ctl::runs {
namespace {

Call call_in(const Record& call) {
  return {call.at(0).get<std::string>(), call.at(2).is_string() ? call.at(2).get<std::string>() : "",
          call.at(1)};
}

}  // namespace

void add_use(agentgpu_usage& usage, const Record& use) {
  const auto add = [](int64_t& sum, const Record& tokens) {
    if (tokens.is_string() || __builtin_add_overflow(sum, tokens.get<uint64_t>(), &sum)) sum = INT64_MAX;
  };
  add(usage.input_tokens, use.at(0));
  add(usage.output_tokens, use.at(1));
  usage.cost += use.at(2).get<double>();
}

Step message_in(const Record& record) {
  Step step{.kind = Step::kUser, .text = record.at("text").get<std::string>()};
  if (record.contains("tool_calls")) {
    step.kind = Step::kReply;
    step.outcome = record.value("stop", "");
    for (const Record& call : record.at("tool_calls")) step.calls.push_back(call_in(call));
    add_use(step.usage, record.at("use"));
    step.spans = spans_of_reply(record);
  } else if (record.contains("outcome")) {
    step.kind = Step::kResult;
    step.outcome = record.value("outcome", "");
    if (record.contains("of")) step.call = call_in(record.at("of"));
    if (record.contains("answered_by")) step.answered_by = record.value("answered_by", "");
    step.spans = spans_of_result(record);
  }
  if (record.contains("attachments")) {
    for (const Record& one : record.at("attachments")) {
      const auto& base64 = one.at("data").get_ref<const std::string&>();
      step.attachments.push_back(
          {one.value("name", ""), one.value("type", ""), (base64.find_last_not_of('=') + 1) * 3 / 4});
    }
  }
  return step;
}

void complete_under_way(Step& step, DaemonLink& link) {
  // The sub-agent's own steps say what it waits for.
  if (step.outcome == "no_process" && step.sub_agent) step.outcome = "running";
  // What would be approved may differ from what the model wrote.
  const auto approval = step.outcome == "asking" ? link.read(step.session, "approval") : std::nullopt;
  if (approval && step.call) step.call->arguments = approval->at("arguments");
}

}  // namespace agentgpu::ctl::runs
