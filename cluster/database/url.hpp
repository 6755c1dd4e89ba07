// A cluster's URL: that of libpq, with the further parameter `schema`.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace agentgpu::cluster {

class Url {
 public:
  // Throws std::invalid_argument with a cause that quotes nothing of it.
  explicit Url(std::string_view text);

  // It may hold a password.
  [[nodiscard]] const std::string& for_libpq() const { return for_libpq_; }
  // Only lower-case letters, digits and underscores.
  [[nodiscard]] const std::string& schema() const { return schema_; }
  // The hosts, the database and the schema.
  [[nodiscard]] const std::string& shown() const { return shown_; }

 private:
  void take_parameters(std::string_view query);
  void describe();

  std::string for_libpq_;
  std::string schema_ = "agentgpu";
  std::string shown_;
};

bool is_url(std::string_view text);

inline constexpr char kBlank = '*';
// Overwrites what looks like a database's URL among a process's arguments, and returns the last.
std::string blank_urls(std::span<char*> arguments);

}  // namespace agentgpu::cluster
