#include "ctl/plan/grouping.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <stdexcept>

#include "ctl/commands.hpp"
#include "ctl/programs/source.hpp"
#include "program/compile.hpp"
#include "program/library.hpp"
#include "program/suggest.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::ctl::plan {
namespace {

using program::quote;

// Empty for a route that is not one of the study's.
std::string class_of(std::string route) {
  for (char& c : route) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (route.starts_with("tool:")) return "tool_call";
  return route == "error" || route == "final_or_text" ? route : "";
}

std::string known_class_of(const std::string& route) {
  std::string name = class_of(route);
  if (!name.empty()) return name;
  throw std::runtime_error(fmt::format(
      "the route {} has no class, since it is not error, final_or_text or tool:NAME", quote(route)));
}

// A model call's outcome is an event in the state that made the call. The linker gives that pair its route.
class CompiledRoutes {
 public:
  explicit CompiledRoutes(const std::string& file)
      : file_(file), program_(program::compile(read_program(file), file)) {
    shm::Private<shm::Catalog> catalog;
    program::Library library;
    library.load(library.add_space(*catalog), program_);
    const device::Tables& tables = library.tables();
    for (size_t state = 0; state < program_.states.size(); ++state) {
      for (size_t event = 0; event < program_.states[state].on.size(); ++event) {
        const device::Route route = tables.dispatch[tables.states[state].first_route + event];
        if (route == 0) continue;
        const std::string_view name = program::event_name(program_, event);
        labels_[fmt::format("{}/{}", program_.states[state].name, name)] = library.route_labels()[route];
      }
    }
  }

  void add_map(const std::string& map, const std::vector<std::string>& routes) {
    const size_t equals = map.rfind('=');
    if (equals == std::string::npos || equals == 0 || map.find('/', equals) == std::string::npos) {
      throw UsageError(fmt::format("--map: {} is not ROUTE=STATE/EVENT", quote(map)));
    }
    const std::string route = map.substr(0, equals);
    const std::string pair = map.substr(equals + 1);
    const bool is_class = route == "error" || route == "final_or_text" || route == "tool_call";
    if (!is_class && std::ranges::count(routes, route) == 0) {
      throw std::runtime_error(
          fmt::format("--map: the traces have no route {}{}", quote(route), program::suggest(route, routes)));
    }
    if (!labels_.contains(pair)) {
      std::vector<std::string_view> pairs;
      pairs.reserve(labels_.size());
      for (const auto& entry : labels_) pairs.push_back(entry.first);
      throw std::runtime_error(
          fmt::format("{}: no rule is for {}{}", file_, quote(pair), program::suggest(pair, pairs)));
    }
    if (!mapped_.emplace(route, labels_.at(pair)).second) {
      throw UsageError(fmt::format("--map: {} is mapped twice", quote(route)));
    }
  }

  [[nodiscard]] std::string label_of(const std::string& route) const {
    const std::string name = class_of(route);
    for (const std::string& key : {route, name}) {
      if (const auto found = mapped_.find(key); found != mapped_.end()) return found->second;
    }
    if (name.empty())
      refuse(route, fmt::format("the route {} is not error, final_or_text or tool:NAME", quote(route)));
    return label_in_model_states(name, name == "error" ? "failure" : "reply");
  }

 private:
  // A trace does not say in which of several such states a call was made, so they must agree.
  [[nodiscard]] std::string label_in_model_states(const std::string& key, std::string_view event) const {
    std::string label;
    for (const program::State& state : program_.states) {
      if (state.effect != "call_model") continue;
      const auto found = labels_.find(fmt::format("{}/{}", state.name, event));
      if (found == labels_.end()) {
        refuse(key, fmt::format("the state {} has no rule on {}", quote(state.name), quote(event)));
      }
      if (!label.empty() && label != found->second) {
        refuse(key, fmt::format("the states that call the model differ in their rules on {}", quote(event)));
      }
      label = found->second;
    }
    if (label.empty()) refuse(key, "no state has call = \"call_model\"");
    return label;
  }

  [[noreturn]] void refuse(const std::string& key, std::string_view cause) const {
    throw std::runtime_error(fmt::format("{}: {}; say what such a call is to the program with --map {}",
                                         file_, cause, quote(key + "=STATE/EVENT")));
  }

  std::string file_;
  program::Program program_;
  std::map<std::string, std::string> labels_;  // Of the compiled routes, by "state/event".
  std::map<std::string, std::string> mapped_;  // The same, by recorded route or class.
};

}  // namespace

std::vector<std::string> group_names(const LoadOptions& options, std::vector<std::string> routes) {
  if (!options.program.empty()) {
    CompiledRoutes compiled(options.program);
    for (const std::string& map : options.maps) compiled.add_map(map, routes);
    for (std::string& route : routes) route = compiled.label_of(route);
  } else if (options.group == "class") {
    for (std::string& route : routes) route = known_class_of(route);
  }
  return routes;
}

}  // namespace agentgpu::ctl::plan
