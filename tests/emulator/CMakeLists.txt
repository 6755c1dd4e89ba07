# The parser, the machine, the checks and the device need no CUDA toolkit.
add_library(emulator STATIC
  checks/accesses.cpp checks/races.cpp checks/store_buffer.cpp
  machine/arithmetic.cpp machine/block.cpp machine/collectives.cpp machine/decoder.cpp machine/grid.cpp
  machine/layout.cpp machine/memory.cpp machine/memory_unit.cpp machine/program.cpp machine/warp.cpp
  parser/lexer.cpp parser/module.cpp parser/parser.cpp
  runtime/coverage.cpp runtime/device.cpp runtime/kernels.cpp)
target_link_libraries(emulator PUBLIC Boost::headers fmt::fmt PRIVATE nlohmann_json::nlohmann_json)

agentgpu_test(emulator_test
  SOURCES tests/arithmetic_test.cpp tests/checks_test.cpp tests/device_test.cpp tests/machine_test.cpp
    tests/parser_test.cpp
  LIBRARIES emulator)

if(AGENTGPU_HAS_CUDA)
  include(programs.cmake)
endif()
