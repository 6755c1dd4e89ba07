#include "ctl/runs/schema.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>

#include "program/suggest.hpp"

namespace agentgpu::ctl::runs {
namespace {

// A schema may refer to itself.
constexpr int kSchemaDepthMax = 200;
constexpr int kChecksMax = 1'000'000;

bool is_annotation(const std::string& keyword) {
  static const std::set<std::string> annotations{
      "$comment", "$defs",       "$schema",    "contentEncoding", "contentMediaType",
      "default",  "definitions", "deprecated", "description",     "discriminator",
      "examples", "format",      "readOnly",   "title",           "writeOnly"};
  return annotations.contains(keyword);
}

bool has_type(const Record& value, const Record& type) {
  if (type.is_array())
    return std::ranges::any_of(type, [&](const Record& one) { return has_type(value, one); });
  if (type == "integer") return value.is_number() && std::trunc(value.get<double>()) == value.get<double>();
  return type == value.type_name();
}

// Exact for all of 64 bits.
long double exactly(const Record& number) { return number.get<long double>(); }

// What a bound applies to, if the value is of its kind.
std::optional<long double> measure(const Record& value, std::string_view keyword) {
  if (keyword.ends_with("imum")) return value.is_number() ? std::optional(exactly(value)) : std::nullopt;
  if (keyword.ends_with("Length") && value.is_string()) {
    return std::ranges::count_if(value.get_ref<const std::string&>(),
                                 [](char c) { return (c & 0xC0) != 0x80; });
  }
  const bool counts =
      keyword.ends_with("Items") ? value.is_array() : keyword.ends_with("Properties") && value.is_object();
  return counts ? std::optional<long double>(value.size()) : std::nullopt;
}

// None for a keyword that is no bound.
std::optional<bool> is_within(const Record& value, const std::string& keyword, const Record& bound) {
  static const std::set<std::string> bounds{"exclusiveMaximum", "exclusiveMinimum", "maxItems", "maxLength",
                                            "maxProperties",    "maximum",          "minItems", "minLength",
                                            "minProperties",    "minimum"};
  if (!bounds.contains(keyword)) return std::nullopt;
  const std::optional<long double> size = measure(value, keyword);
  if (!size) return true;
  if (keyword == "exclusiveMinimum") return *size > exactly(bound);
  if (keyword == "exclusiveMaximum") return *size < exactly(bound);
  return keyword.starts_with("min") ? *size >= exactly(bound) : *size <= exactly(bound);
}

class SchemaCheck {
 public:
  explicit SchemaCheck(const Record& root) : root_(root) {}

  std::string problem(const Record& value, const Record& schema, const std::string& path) {
    if (schema.is_boolean()) return schema.get<bool>() ? "" : path + ": it is not allowed";
    if (++depth_ > kSchemaDepthMax || ++checks_ > kChecksMax)
      throw std::invalid_argument("its schema is too deep");
    std::string found = inner_problem(value, schema, path);
    for (const auto& [keyword, rule] : schema.items()) {
      if (found.empty() && !meets(value, keyword, rule, path))
        found = fmt::format("{}: {} does not meet {} {}", path, program::quote(value.dump()), keyword,
                            text_of(rule));
    }
    --depth_;
    return found;
  }

 private:
  // Of the keywords that lead to another schema, whose own words say more.
  std::string inner_problem(const Record& value, const Record& schema, const std::string& path) {
    std::string found;
    const auto check = [&](const Record& part, const Record* its_schema, const std::string& its_path) {
      if (found.empty() && its_schema != nullptr) found = problem(part, *its_schema, its_path);
    };
    if (const Record* const reference = member(&schema, "$ref")) check(value, &resolve(*reference), path);
    const std::string prefix = path.empty() ? "" : path + '.';
    if (value.is_object()) {
      for (const auto& [name, part] : value.items()) {
        const Record* const own = member(member(&schema, "properties"), name);
        check(part, own != nullptr ? own : member(&schema, "additionalProperties"), prefix + name);
        check(name, member(&schema, "propertyNames"), prefix + name);
      }
    }
    const Record* const firsts = member(&schema, "prefixItems");
    for (size_t at = 0; value.is_array() && at < value.size(); ++at) {
      const bool is_first = firsts != nullptr && at < firsts->size();
      check(value[at], is_first ? &firsts->at(at) : member(&schema, "items"), prefix + std::to_string(at));
    }
    return found;
  }

  bool meets(const Record& value, const std::string& keyword, const Record& rule, const std::string& path) {
    static const std::set<std::string> inner{"$ref",        "additionalProperties", "items",
                                             "prefixItems", "properties",           "propertyNames"};
    if (is_annotation(keyword) || inner.contains(keyword)) return true;
    if (const std::optional<bool> is_met = is_within(value, keyword, rule)) return *is_met;
    const auto matches = [&](const Record& schema) { return problem(value, schema, path).empty(); };
    if (keyword == "type") return has_type(value, rule);
    if (keyword == "const") return value == rule;
    if (keyword == "enum") return std::find(rule.begin(), rule.end(), value) != rule.end();
    if (keyword == "anyOf") return std::ranges::any_of(rule, matches);
    if (keyword == "allOf") return std::ranges::all_of(rule, matches);
    if (keyword == "oneOf") return std::ranges::count_if(rule, matches) == 1;
    if (keyword == "required") {
      const auto has = [&](const Record& name) { return value.contains(name.get<std::string>()); };
      return !value.is_object() || std::ranges::all_of(rule, has);
    }
    if (keyword == "uniqueItems")
      return !value.is_array() || rule == false ||
             std::set<Record>(value.begin(), value.end()).size() == value.size();
    throw std::invalid_argument(
        fmt::format("the schema of {} uses {}", program::quote(path), program::quote(keyword)));
  }

  [[nodiscard]] const Record& resolve(const Record& reference) const {
    const auto text = reference.get<std::string>();
    if (text.starts_with("#/")) {
      const Record::json_pointer pointer(text.substr(1));
      if (root_.contains(pointer)) return root_.at(pointer);
    }
    throw std::invalid_argument("its schema refers to " + program::quote(text));
  }

  static const Record* member(const Record* object, const std::string& name) {
    return object != nullptr && object->contains(name) ? &object->at(name) : nullptr;
  }

  const Record& root_;
  int depth_ = 0;
  int checks_ = 0;
};

}  // namespace

std::string problem_with(const Record& value, const Record& schema) {
  try {
    return SchemaCheck(schema).problem(value, schema, "");
  } catch (const Record::exception&) {
    throw std::invalid_argument("its schema has a value of an unusual type");
  }
}

}  // namespace agentgpu::ctl::runs
