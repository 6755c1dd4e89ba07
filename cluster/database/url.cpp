#include "cluster/database/url.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <memory>
#include <stdexcept>

#include "cluster/database/libpq.hpp"

namespace agentgpu::cluster {
namespace {

constexpr size_t kSchemaBytesMax = 63;
constexpr size_t kNone = std::string_view::npos;

[[noreturn]] void refuse(std::string_view cause) {
  throw std::invalid_argument(fmt::format("the cluster's URL is not valid: {}", cause));
}

// libpq's messages quote the part that is wrong, which may be the password.
std::map<std::string, std::string> parse(const std::string& url) {
  char* error = nullptr;
  const std::unique_ptr<PQconninfoOption, void (*)(PQconninfoOption*)> options(
      pq().PQconninfoParse(url.c_str(), &error), pq().PQconninfoFree);
  const std::unique_ptr<char, void (*)(void*)> owner(error, pq().PQfreemem);
  if (!options) {
    const std::string_view message = error != nullptr ? error : "out of memory";
    const std::string query = url.substr(std::min(url.find('?'), url.size()));
    const bool may_have_password = query.find("password") != kNone || query.find('@') != kNone;
    const bool is_name = message.starts_with("invalid URI query parameter") && !may_have_password;
    refuse(fmt::format("{}; in a password, write each special character with %",
                       message.substr(0, message.find_first_of(is_name ? "\n" : ":\"\n"))));
  }
  std::map<std::string, std::string> given;
  for (const PQconninfoOption* option = options.get(); option->keyword != nullptr; ++option) {
    if (option->val != nullptr) given[option->keyword] = option->val;
  }
  return given;
}

}  // namespace

// SQLAlchemy names a driver after a plus.
bool is_url(std::string_view text) {
  const std::string_view scheme = text.substr(0, std::min(text.find("://"), text.find('+')));
  return (scheme == "postgresql" || scheme == "postgres") && text.find("://") != kNone;
}

std::string blank_urls(std::span<char*> arguments) {
  std::string url;
  for (char* const argument : arguments) {
    const std::string_view text = argument;
    const size_t start = text.starts_with("--") ? text.find('=') + 1 : 0;
    if (!text.substr(start).starts_with("postgres") || text.find("://") == kNone) continue;
    url = text.substr(start);
    std::fill_n(argument + start, url.size(), kBlank);
  }
  return url;
}

Url::Url(std::string_view text) {
  if (!is_url(text)) refuse("it must begin with postgresql://");
  if (std::ranges::any_of(text, [](unsigned char byte) { return byte < ' '; }))
    refuse("it has a line break or another control character");
  const size_t authority = text.find("://") + 3;
  const size_t mark = text.find_first_of("@/", authority);
  const size_t host = mark != kNone && text[mark] == '@' ? mark + 1 : authority;
  const size_t query = text.find('?', host);
  // libpq would take a part of the password for the host or the database, and show it in its errors.
  if (text.find('@', host) < query) refuse("in a user's name or a password, write @ as %40 and / as %2F");
  if (text.substr(0, host).find('=', text.find('?')) != kNone)
    refuse("in a parameter, write @ as %40; in a password, ? as %3F");
  for_libpq_ = fmt::format("{}://{}", text.substr(0, text.find_first_of("+:")),
                           text.substr(authority, query - authority));
  if (query != kNone) take_parameters(text.substr(query + 1));
  describe();
}

void Url::take_parameters(std::string_view query) {
  constexpr std::string_view kSchema = "schema=";
  for (char separator = '?'; !query.empty();) {
    const std::string_view parameter = query.substr(0, query.find('&'));
    query.remove_prefix(std::min(parameter.size() + 1, query.size()));
    if (parameter.starts_with(kSchema)) {
      schema_ = parameter.substr(kSchema.size());
    } else {
      (for_libpq_ += std::exchange(separator, '&')) += parameter;
    }
  }
  if (schema_.empty() || schema_.size() > kSchemaBytesMax ||
      schema_.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != kNone)
    refuse(fmt::format("a schema's name has 1 to {} lower-case letters, digits and _", kSchemaBytesMax));
}

void Url::describe() {
  std::map<std::string, std::string> given = parse(for_libpq_);
  const std::string& port = given["port"];
  if (port.find_first_not_of("0123456789,") != kNone) refuse("a port is no number");
  shown_ = fmt::format("postgresql://{}{}{}/{}?schema={}", given["host"], port.empty() ? "" : ":", port,
                       given["dbname"], schema_);
}

}  // namespace agentgpu::cluster
