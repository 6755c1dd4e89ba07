#include "program/source.hpp"

#include <toml++/toml.h>

#include <algorithm>
#include <array>
#include <span>

#include "program/compile_error.hpp"
#include "program/parser.hpp"
#include "program/roles.hpp"
#include "program/suggest.hpp"
#include "program/toml_limits.hpp"
#include "shm/limits.hpp"

namespace agentgpu::program::source {
namespace {

using Keys = std::span<const std::string_view>;
constexpr auto kTopKeys = std::to_array<std::string_view>(
    {"name", "start", "deadline", "shares", "needs", "vars", "events", "states", "rules"});
constexpr auto kStateKeys = std::to_array<std::string_view>(
    {"call", "args", "count", "queue", "timeout", "timeout_from", "report", "final", "rules"});
constexpr auto kNeedKeys = std::to_array<std::string_view>({"amount", "size", "used"});
constexpr auto kRuleKeys = std::to_array<std::string_view>({"on", "when", "set", "goto"});

bool contains(Keys keys, std::string_view key) { return std::ranges::find(keys, key) != keys.end(); }

uint32_t line_of(const toml::node& node) { return node.source().begin.line; }

struct Entry {
  std::string_view key;
  toml::source_position position;
  const toml::node* value;

  [[nodiscard]] uint32_t line() const { return position.line; }
};

std::string_view kind_of(const toml::node& node) {
  switch (node.type()) {
    case toml::node_type::table: return "a table";
    case toml::node_type::array: return "a list";
    case toml::node_type::string: return "a string";
    case toml::node_type::integer: return "an integer";
    case toml::node_type::floating_point: return "a float";
    case toml::node_type::boolean: return "a boolean";
    default: return "a date or time";
  }
}

[[noreturn]] void refuse_type(const Entry& entry, std::string_view wanted) {
  refuse(entry.line(), "{} must be {}, not {}", quote(entry.key), wanted, kind_of(*entry.value));
}

// In the order of the text; toml++ sorts them by key.
std::vector<Entry> entries_of(const toml::table& table) {
  std::vector<Entry> entries;
  for (const auto& [key, value] : table) entries.push_back({key.str(), key.source().begin, &value});
  std::ranges::sort(entries, [](const Entry& a, const Entry& b) { return a.position < b.position; });
  return entries;
}

std::vector<Entry> entries_of(const Entry& entry, std::string_view wanted) {
  const toml::table* table = entry.value->as_table();
  if (table == nullptr) refuse_type(entry, wanted);
  return entries_of(*table);
}

std::vector<Entry> at_most(uint32_t limit, std::string_view what, std::vector<Entry> entries) {
  if (entries.size() > limit) {
    refuse(entries[limit].line(), "{} {} are too many; the limit is {}", entries.size(), what, limit);
  }
  return entries;
}

// In TOML a key belongs to the last header above it, so a right key often lands in the wrong table.
std::string where_it_belongs(std::string_view key) {
  if (contains(kRuleKeys, key)) return "; it belongs in a rule, under [[states.NAME.rules]] or [[rules]]";
  if (contains(kStateKeys, key)) return "; it belongs right under [states.NAME], above that state's rules";
  if (contains(kTopKeys, key)) return "; it belongs at the top of the file, above the first table";
  return "";
}

[[noreturn]] void refuse_key(const Entry& entry, std::string_view where, Keys keys) {
  std::string advice = where_it_belongs(entry.key);
  if (advice.empty()) advice = suggest(entry.key, keys);
  if (advice.empty()) {
    for (const std::string_view key : keys)
      advice += (advice.empty() ? "; the keys are " : ", ") + quote(key);
  }
  refuse(entry.line(), "unknown key {} {}{}", quote(entry.key), where, advice);
}

// The text is valid UTF-8, where U+0080 to U+009F are C2 80 to C2 9F.
bool has_control_character(std::string_view text) {
  unsigned char previous = 0;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7F || (previous == 0xC2 && byte < 0xA0)) return true;
    previous = byte;
  }
  return false;
}

std::string checked_name(std::string_view name, uint32_t line, std::string_view what) {
  if (name.empty()) refuse(line, "the {} name is empty", what);
  if (name.size() > limits::kNameBytes) {
    refuse(line, "the {} name {} has {} bytes; the limit is {}", what, quote(name), name.size(),
           limits::kNameBytes);
  }
  if (has_control_character(name)) refuse(line, "the {} name {} has a control character", what, quote(name));
  return std::string(name);
}

std::string checked_identifier(std::string_view name, uint32_t line, std::string_view what) {
  if (!name.empty() && !is_identifier(name)) {
    refuse(line, "the {} name {} must be ASCII letters, digits and '_', and not start with a digit", what,
           quote(name));
  }
  return checked_name(name, line, what);
}

Text read_name(const Entry& entry, std::string_view what) {
  const auto* name = entry.value->as_string();
  if (name == nullptr) refuse_type(entry, fmt::format("one {} name in quotes", what));
  return {checked_name(name->get(), entry.line(), what), entry.line()};
}

Text read_quantity(const Entry& entry) {
  if (const auto* text = entry.value->as_string()) return {text->get(), entry.line()};
  if (const auto* number = entry.value->as_integer()) return {std::to_string(number->get()), entry.line()};
  refuse_type(entry, "an integer, or an expression in quotes");
}

Text read_expression(const Entry& entry) {
  if (const auto* truth = entry.value->as_boolean()) return {truth->get() ? "1" : "0", entry.line()};
  return read_quantity(entry);
}

std::vector<Var> read_vars(const Entry& table) {
  std::vector<Var> vars;
  for (const Entry& entry : at_most(limits::kVars, "vars", entries_of(table, "a table, [vars]"))) {
    if (is_builtin_name(entry.key)) {
      refuse(entry.line(), "{} is a built-in name and can't be declared", quote(entry.key));
    }
    const auto* value = entry.value->as_integer();
    if (value == nullptr) {
      refuse(entry.line(), "the first value of var {} must be an integer, not {}{}", quote(entry.key),
             kind_of(*entry.value), entry.value->is_string() ? where_it_belongs(entry.key) : "");
    }
    vars.push_back({checked_identifier(entry.key, entry.line(), "var"), value->get()});
  }
  return vars;
}

std::vector<std::string> read_fields(const Entry& event) {
  const toml::array* list = event.value->as_array();
  if (list == nullptr) refuse_type(event, R"(a list of field names, such as ["tokens"] or [])");
  if (list->size() > limits::kFields) {
    refuse(event.line(), "{} fields are too many; the limit is {}", list->size(), limits::kFields);
  }
  std::vector<std::string> fields;
  for (const toml::node& node : *list) {
    const auto* name = node.as_string();
    if (name == nullptr) refuse(line_of(node), "a field must be a name in quotes, not {}", kind_of(node));
    if (std::ranges::find(fields, name->get()) != fields.end()) {
      refuse(line_of(node), "event {} has the field {} twice", quote(event.key), quote(name->get()));
    }
    fields.push_back(checked_identifier(name->get(), line_of(node), "field"));
  }
  return fields;
}

std::vector<Event> read_events(const Entry& table) {
  std::vector<Event> events;
  for (const Entry& entry : at_most(limits::kEvents, "events", entries_of(table, "a table, [events]"))) {
    if (entry.key == "timeout" || entry.key == "deadline") {
      refuse(entry.line(), "{} is a built-in event and can't be declared", quote(entry.key));
    }
    events.push_back({checked_name(entry.key, entry.line(), "event"), read_fields(entry)});
  }
  return events;
}

std::vector<Binding> read_bindings(const Entry& table, std::string_view what, uint32_t limit) {
  const std::string wanted = fmt::format(R"(a table, such as {} = {{ n = "n + 1" }})", table.key);
  std::vector<Binding> bindings;
  for (const Entry& entry : at_most(limit, fmt::format("{}s", what), entries_of(table, wanted))) {
    bindings.push_back({{checked_name(entry.key, entry.line(), what), entry.line()}, read_expression(entry)});
  }
  return bindings;
}

Rule read_rule(const toml::table& table) {
  Rule rule;
  rule.line = line_of(table);
  for (const Entry& entry : entries_of(table)) {
    if (entry.key == "on") {
      rule.on = read_name(entry, "event");
    } else if (entry.key == "when") {
      rule.when = read_expression(entry);
    } else if (entry.key == "set") {
      rule.set = read_bindings(entry, "var", limits::kVars);
    } else if (entry.key == "goto") {
      rule.target = read_name(entry, "state");
    } else {
      refuse_key(entry, "in a rule", kRuleKeys);
    }
  }
  return rule;
}

// `total` counts the rules of the whole program.
std::vector<Rule> read_rules(const Entry& entry, std::string_view path, uint32_t& total) {
  if (entry.value->is_table()) {
    refuse(entry.line(), "rules are a list: start each one with [[{0}]], not [{0}]", path);
  }
  const toml::array* list = entry.value->as_array();
  if (list == nullptr) refuse_type(entry, fmt::format("a list of tables, [[{}]]", path));
  std::vector<Rule> rules;
  for (const toml::node& node : *list) {
    if (++total > limits::kRules) refuse(line_of(node), "too many rules; the limit is {}", limits::kRules);
    const toml::table* table = node.as_table();
    if (table == nullptr) refuse(line_of(node), "a rule must be a table, not {}", kind_of(node));
    rules.push_back(read_rule(*table));
  }
  return rules;
}

bool is_from_delivery(const Entry& entry) {
  constexpr std::string_view kWanted = R"("entry" or "delivery")";
  const auto* text = entry.value->as_string();
  if (text == nullptr) refuse_type(entry, kWanted);
  if (text->get() != "entry" && text->get() != "delivery") {
    refuse(entry.line(), "{} must be {}, not {}", quote(entry.key), kWanted, quote(text->get()));
  }
  return text->get() == "delivery";
}

void read_state_key(const Entry& entry, State& state, uint32_t& rule_total) {
  if (entry.key == "call") {
    state.effect = read_name(entry, "effect").text;
  } else if (entry.key == "args") {
    state.args = read_bindings(entry, "arg", limits::kArgs);
  } else if (entry.key == "count") {
    state.count = read_quantity(entry);
  } else if (entry.key == "queue") {
    state.queue = read_name(entry, "queue").text;
  } else if (entry.key == "timeout") {
    state.timeout = read_quantity(entry);
  } else if (entry.key == "timeout_from") {
    state.times_delivery = is_from_delivery(entry);
  } else if (entry.key == "report") {
    state.args = read_bindings(entry, "report value", limits::kArgs);
  } else if (entry.key == "final") {
    if (!entry.value->is_boolean()) refuse_type(entry, "true or false");
    state.is_final = entry.value->value_or(false);
  } else if (entry.key == "rules") {
    state.rules = read_rules(entry, fmt::format("states.{}.rules", state.name.text), rule_total);
  } else {
    refuse_key(entry, "in state " + quote(state.name.text), kStateKeys);
  }
}

void check_state_key(const Entry& entry, const State& state) {
  if (state.is_final && entry.key != "final" && entry.key != "args") {
    refuse(entry.line(), "state {} is final, so it can have 'args' but not {}", quote(state.name.text),
           quote(entry.key));
  }
  const bool needs_call =
      entry.key == "args" || entry.key == "count" || entry.key == "queue" || entry.key == "timeout_from";
  if (needs_call && !state.is_final && state.effect.empty()) {
    refuse(entry.line(), "state {} has {} but no 'call'{}", quote(state.name.text), quote(entry.key),
           entry.key == "args" ? "; for a result, add final = true" : "");
  }
  const auto refuse_if = [&](bool is_wrong, std::string_view key, std::string_view cause) {
    if (is_wrong && entry.key == key)
      refuse(entry.line(), "state {} has {} {}", quote(state.name.text), quote(key), cause);
  };
  refuse_if(!state.effect.empty(), "report", "and a 'call'; a call's values go in 'args'");
  refuse_if(!state.timeout, "timeout_from", "but no 'timeout'");
  refuse_if(state.times_delivery && !state.queue.empty(), "timeout_from",
            "and a 'queue'; a queued call is timed from entry");
}

State read_state(const Entry& table, uint32_t& rule_total) {
  if (table.key == kFaulted) refuse(table.line(), "'faulted' is a built-in state and can't be declared");
  State state;
  state.name = {checked_name(table.key, table.line(), "state"), table.line()};
  const auto entries = entries_of(table, "a state, written as a table such as [states.NAME]");
  for (const Entry& entry : entries) read_state_key(entry, state, rule_total);
  for (const Entry& entry : entries) check_state_key(entry, state);
  for (const Rule& rule : state.rules) {
    if (!rule.on && !rule.target) refuse(rule.line, "a rule without 'on' is automatic and needs 'goto'");
  }
  return state;
}

Need read_need(const toml::node& node) {
  const toml::table* table = node.as_table();
  if (table == nullptr) refuse(line_of(node), "a need must be a table, not {}", kind_of(node));
  Need need;
  for (const Entry& entry : entries_of(*table)) {
    if (!contains(kNeedKeys, entry.key)) refuse_key(entry, "in a need", kNeedKeys);
    (entry.key == "amount" ? need.amount
     : entry.key == "size" ? need.size
                           : need.used) = read_name(entry, "var");
  }
  if (table->size() != kNeedKeys.size()) refuse(line_of(node), "a need has 'amount', 'size' and 'used'");
  return need;
}

void read_role(const Entry& entry, File& file) {
  if (entry.key == "shares") {
    if (!entry.value->is_boolean()) refuse_type(entry, "true or false");
    if (!entry.value->value_or(false)) return;
  } else {
    const toml::array* list = entry.value->as_array();
    if (list == nullptr) refuse_type(entry, "a list of tables");
    if (list->empty() || list->size() > limits::kNeeds)
      refuse(entry.line(), "a claim has 1 to {} needs, not {}", limits::kNeeds, list->size());
    for (const toml::node& node : *list) file.needs.push_back(read_need(node));
  }
  if (file.role != device::Role::kNone)
    refuse(entry.line(), "a program can't have both 'shares' and 'needs'");
  file.role = entry.key == "shares" ? device::Role::kAmount : device::Role::kClaim;
  file.role_line = entry.line();
}

// Refuses what an amount or a claim can't have, and gives it its built-in vars.
void apply_role(File& file) {
  const auto refuse_if = [&](bool is_wrong, const std::string& what) {
    if (!is_wrong) return;
    refuse(file.role_line, "a program with '{}' can't have {}", file.needs.empty() ? "shares" : "needs",
           what);
  };
  refuse_if(file.deadline.has_value(), "a 'deadline'; use a state's 'timeout'");
  refuse_if(std::ranges::any_of(file.states, [](const State& state) { return !state.queue.empty(); }),
            "a 'queue'");
  refuse_if(file.vars.size() > limits::kSharingVars, fmt::format("more than {} vars", limits::kSharingVars));
  refuse_if(std::ranges::count(file.events, "wake", &Event::name) > 0,
            "its own event 'wake', which is built in");
  const std::vector<Var> built_in = built_in_vars(file.role);
  for (const Var& var : built_in) {
    refuse_if(std::ranges::count(file.vars, var.name, &Var::name) > 0,
              fmt::format("its own var {}, which is built in", quote(var.name)));
  }
  file.vars.insert(file.vars.begin(), built_in.begin(), built_in.end());
}

void read_top_key(const Entry& entry, File& file, uint32_t& rule_total) {
  if (entry.key == "name") {
    file.name = read_name(entry, "program").text;
  } else if (entry.key == "start") {
    file.start = read_name(entry, "state");
  } else if (entry.key == "deadline") {
    file.deadline = read_quantity(entry);
  } else if (entry.key == "shares" || entry.key == "needs") {
    read_role(entry, file);
  } else if (entry.key == "vars") {
    file.vars = read_vars(entry);
  } else if (entry.key == "events") {
    file.events = read_events(entry);
  } else if (entry.key == "states") {
    const auto states = entries_of(entry, "tables such as [states.NAME]");
    for (const Entry& state : at_most(limits::kStates, "states", states)) {
      file.states.push_back(read_state(state, rule_total));
    }
  } else if (entry.key == "rules") {
    file.rules = read_rules(entry, "rules", rule_total);
  } else {
    refuse_key(entry, "at the top level", kTopKeys);
  }
}

toml::table parse_toml(std::string_view text) {
  screen(text);
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    refuse(std::max(error.source().begin.line, 1U), "not valid TOML: {}", error.description());
  }
}

}  // namespace

File read(std::string_view text) {
  const toml::table document = parse_toml(text);
  File file;
  uint32_t rule_total = 0;
  for (const Entry& entry : entries_of(document)) read_top_key(entry, file, rule_total);

  if (file.name.empty()) refuse(1, R"(the program needs a 'name': write name = "..." above the first table)");
  if (file.start.text.empty()) {
    refuse(1, R"(the program needs a 'start' state: write start = "..." above the first table)");
  }
  for (const Rule& rule : file.rules) {
    if (!rule.on) refuse(rule.line, "a rule in [[rules]] needs 'on'; automatic rules belong to one state");
  }
  if (file.role != device::Role::kNone) apply_role(file);
  State& faulted = file.states.emplace_back();
  faulted.name = {std::string(kFaulted), 1};
  faulted.is_final = true;
  return file;
}

}  // namespace agentgpu::program::source
