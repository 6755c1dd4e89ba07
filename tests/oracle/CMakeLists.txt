add_library(agentgpu_oracle STATIC
  audit.cpp expression.cpp expression_generator.cpp input_generator.cpp messages.cpp program.cpp
  program_generator.cpp scenario.cpp session.cpp sharing.cpp sharing_inputs.cpp sharing_programs.cpp world.cpp)
target_link_libraries(agentgpu_oracle PRIVATE fmt::fmt xxhash::xxhash)

add_library(oracle_reader STATIC reader.cpp)
target_link_libraries(oracle_reader PRIVATE fmt::fmt tomlplusplus::tomlplusplus)

add_executable(write_samples write_samples.cpp)
target_link_libraries(write_samples PRIVATE agentgpu_oracle fmt::fmt)
set_target_properties(write_samples PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

agentgpu_test(model_test
  SOURCES language_test.cpp scenario_test.cpp sharing_test.cpp world_test.cpp
  LIBRARIES agentgpu_oracle oracle_reader)
