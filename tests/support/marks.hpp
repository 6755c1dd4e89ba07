#pragma once

#include <doctest/doctest.h>

#include <initializer_list>

#include "device/marks.hpp"

namespace agentgpu::test {

using device::Mark;

inline void forget_marks() {
  for (std::atomic<bool>& is_reached : device::marks_reached) is_reached = false;
}

inline bool is_reached(Mark mark) { return device::marks_reached.at(static_cast<size_t>(mark)); }

inline void check_marks(std::initializer_list<Mark> marks) {
  for (const Mark mark : marks)
    CHECK_MESSAGE(is_reached(mark), "no step took the path of mark ", static_cast<int>(mark));
}

}  // namespace agentgpu::test
