#include "ctl/graph/diagram.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <span>
#include <sstream>
#include <tuple>

#include "program/suggest.hpp"

namespace agentgpu::ctl::graph {
namespace {

namespace source = program::source;
using Kind = Diagram::Node::Kind;

constexpr size_t kLabelColumns = 32;
// More would be unreadable, and together they stay below what Graphviz takes in one string.
constexpr size_t kLabelLinesMax = 30;
constexpr size_t kWordBytesMax = 80;

// Breaks lines between words, wherever the source had them.
void write(Label& label, const std::string& text) {
  std::istringstream words(text);
  bool is_first = true;
  for (std::string word; words >> word; is_first = false) {
    // Only an expression has such words, and it is ASCII.
    if (word.size() > kWordBytesMax) word = word.substr(0, kWordBytesMax) + "...";
    word = program::escape(word);
    if (is_first || label.back().size() + 1 + word.size() > kLabelColumns) {
      label.push_back(word);
    } else {
      label.back() += " " + word;
    }
  }
}

void shorten(Label& label) {
  if (label.size() <= kLabelLinesMax) return;
  const size_t left_out = label.size() - (kLabelLinesMax - 1);
  label.resize(kLabelLinesMax);
  label.back() = fmt::format("... and {} more lines", left_out);
}

Diagram::Node node_of(const source::State& state) {
  const auto always_moves = [](const source::Rule& rule) { return !rule.on && !rule.when; };
  const bool is_passing = std::ranges::any_of(state.rules, always_moves);
  Label label{program::escape(state.name.text)};
  if (!state.effect.empty()) write(label, "call " + state.effect);
  if (state.count) write(label, "count " + state.count->text);
  if (!state.queue.empty()) write(label, "queue " + state.queue);
  if (state.timeout)
    write(label, "timeout " + state.timeout->text + (state.times_delivery ? " from delivery" : ""));
  return {state.is_final ? Kind::kFinal : is_passing ? Kind::kPassing : Kind::kWaiting, label};
}

// A rule that competes with others has its place among them, since the first that matches runs.
std::string caption_of(const source::Rule& rule, size_t place, size_t rivals) {
  std::string caption = rule.on ? rule.on->text : "";
  if (rivals > 1) caption += fmt::format(" ({})", place);
  if (rule.when) return caption + " if " + rule.when->text;
  return place > 1 ? caption + " else" : caption;
}

std::string effect_of(const source::Rule& rule) {
  std::string effect = rule.set.empty() ? ": stays" : ": sets";
  for (const source::Binding& binding : rule.set)
    effect += fmt::format("{} {}", &binding == &rule.set.front() ? "" : ",", binding.name.text);
  return effect;
}

class DiagramBuilder {
 public:
  Diagram build(const source::File& file) && {
    Label opening{"open " + program::escape(file.name)};
    if (file.deadline) write(opening, "deadline " + file.deadline->text);
    const size_t open = add({Kind::kOpen, opening});
    // `faulted` comes last, and is drawn only where the program names it.
    const auto states = std::span(file.states).first(file.states.size() - 1);
    for (const source::State& state : states) node_named_[state.name.text] = add(node_of(state));

    diagram_.edges.push_back({open, node_called(file.start.text), false, {}});
    for (const source::State& state : states) add_rules(node_named_.at(state.name.text), state.rules);
    if (!file.rules.empty())
      add_rules(add({Kind::kAnyState, {"any state, after its own rules"}}), file.rules);
    for (Diagram::Node& node : diagram_.nodes) shorten(node.label);
    for (Diagram::Edge& edge : diagram_.edges) shorten(edge.label);
    return std::move(diagram_);
  }

 private:
  size_t add(Diagram::Node node) {
    diagram_.nodes.push_back(std::move(node));
    return diagram_.nodes.size() - 1;
  }

  size_t node_called(const std::string& name) {
    if (!node_named_.contains(name)) node_named_[name] = add({Kind::kFinal, {name}});
    return node_named_[name];
  }

  Label& edge_label(size_t from, size_t to, bool is_automatic) {
    const auto [found, is_new] = edge_between_.try_emplace({from, to, is_automatic}, diagram_.edges.size());
    if (is_new) diagram_.edges.push_back({from, to, is_automatic, {}});
    return diagram_.edges[found->second].label;
  }

  // One without `goto` stands inside its node, since a loop would mean that the state is entered anew.
  void add_rules(size_t from, const std::vector<source::Rule>& rules) {
    const auto event_of = [](const source::Rule& rule) { return rule.on ? rule.on->text : ""; };
    std::map<std::string, size_t> rivals;
    std::map<std::string, size_t> places;
    for (const source::Rule& rule : rules) ++rivals[event_of(rule)];
    for (const source::Rule& rule : rules) {
      const std::string caption = caption_of(rule, ++places[event_of(rule)], rivals[event_of(rule)]);
      if (rule.target) {
        Label& label = edge_label(from, node_called(rule.target->text), !rule.on);
        if (!label.empty()) label.back() += ";";
        write(label, caption);
      } else {
        write(diagram_.nodes[from].label, "on " + caption + effect_of(rule));
      }
    }
  }

  Diagram diagram_;
  std::map<std::string, size_t> node_named_;
  std::map<std::tuple<size_t, size_t, bool>, size_t> edge_between_;
};

}  // namespace

Diagram diagram_of(const source::File& file) { return DiagramBuilder().build(file); }

}  // namespace agentgpu::ctl::graph
