#include "cluster/shared_library.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <stdexcept>

namespace agentgpu::cluster {

SharedLibrary::SharedLibrary(const char* file, const char* package) : handle_(::dlopen(file, RTLD_NOW)) {
  if (handle_ != nullptr) return;
  throw std::runtime_error(fmt::format(
      "a cluster needs {}, which is in the package {} on Debian and Ubuntu: {}", file, package, ::dlerror()));
}

void* SharedLibrary::find(const char* symbol) const {
  if (void* const address = ::dlsym(handle_, symbol)) return address;
  throw std::runtime_error(fmt::format("a library that a cluster needs is too old: {}", ::dlerror()));
}

}  // namespace agentgpu::cluster
