agentgpu_test(program_test
  SOURCES compile_test.cpp error_test.cpp expression_test.cpp library_test.cpp limit_test.cpp verify_test.cpp
  LIBRARIES agentgpu_program xxhash::xxhash)
