agentgpu_test(program_test
  SOURCES compile_test.cpp error_test.cpp expression_test.cpp library_test.cpp limit_test.cpp verify_test.cpp
  LIBRARIES agentgpu_program xxhash::xxhash)

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
add_test(NAME compile_routes COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_compile_routes.py
  $<TARGET_FILE:compile_routes> ${CMAKE_CXX_COMPILER})
