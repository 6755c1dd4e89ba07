#include "ctl/trace/notes.hpp"

#include <fmt/core.h>

#include <string_view>

#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"

namespace agentgpu::ctl::trace {
namespace {

constexpr size_t kNamedFilesMax = 20;

struct Wording {
  std::string_view verb;
  std::string_view noun;
  std::string_view reason;
};

// In the order of `Note`.
constexpr std::array<Wording, static_cast<size_t>(Note::kCount)> kWordings{{
    {"skipped", "span", "not a model call (a tool, an agent, embeddings, HTTP and so on)"},
    {"skipped", "log record", "not a model's output"},
    {"skipped", "LiteLLM request", "not a model call (embeddings, speech and so on)"},
    {"skipped", "JSON object", "not a span, an observation, a LiteLLM log entry or a tau2 simulation"},
    {"skipped", "health check", "sent by LiteLLM's proxy, not by the agent"},
    {"skipped", "message", "from the simulated user, not from the agent"},
    {"skipped", "assistant message", "scripted, as there is no usage"},
    {"skipped", "model call", "unfinished, with no end at or after its start"},
    {"skipped", "duplicate", "the same call was recorded before"},
    {"skipped", "span", "wrapped in another span of the same call"},
    {"skipped", "span", "only a wrapper of several calls, which each count"},
    {"skipped", "log record", "output of a model call whose span is not here"},
    {"skipped", "session", "no model call"},
    {"assumed final_or_text for", "call", "the trace does not record the output"},
    {"wrote tool:<unknown> for", "call", "a tool was called, and the trace does not name it"},
}};

}  // namespace

void Notes::skip_file(const std::string& cause) {
  if (files_.size() < kNamedFilesMax) {
    files_.push_back("skipped " + printable(cause));
  } else {
    ++more_files_;
  }
}

std::vector<std::string> Notes::lines() const {
  std::vector<std::string> lines = files_;
  if (more_files_ > 0) lines.push_back("skipped " + counted(more_files_, "more file"));
  for (size_t note = 0; note < counts_.size(); ++note) {
    const auto& [verb, noun, reason] = kWordings[note];
    if (counts_[note] > 0)
      lines.push_back(fmt::format("{} {}: {}", verb, counted(counts_[note], noun), reason));
  }
  return lines;
}

}  // namespace agentgpu::ctl::trace
