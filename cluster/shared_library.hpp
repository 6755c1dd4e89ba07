// A library that is loaded at run time, so that a machine without a cluster can do without it.
#pragma once

namespace agentgpu::cluster {

class SharedLibrary {
 public:
  // Throws if it is missing, and names the Debian package. It stays loaded.
  SharedLibrary(const char* file, const char* package);

  [[nodiscard]] void* find(const char* symbol) const;

 private:
  void* handle_;
};

}  // namespace agentgpu::cluster

// In a struct whose first member is `library`: a member that is called as the function would be.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name that is being declared.
#define AGENTGPU_IMPORT(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(library.find(#name))
// NOLINTEND(bugprone-macro-parentheses)
