// The system headers that most files include. See quick.cmake.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

// GCC would instantiate this one's templates again for every file.
#ifdef __clang__
#include <nlohmann/json.hpp>
#endif
