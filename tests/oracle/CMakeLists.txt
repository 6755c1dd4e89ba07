add_library(agentgpu_oracle STATIC
  expression.cpp expression_generator.cpp input_generator.cpp messages.cpp program.cpp
  program_generator.cpp scenario.cpp session.cpp world.cpp)
target_link_libraries(agentgpu_oracle PRIVATE fmt::fmt xxhash::xxhash)

agentgpu_test(model_test
  SOURCES language_test.cpp scenario_test.cpp world_test.cpp
  LIBRARIES agentgpu_oracle)
