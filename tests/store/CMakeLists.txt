add_library(store_fixture STATIC fixture.cpp)
target_link_libraries(store_fixture PUBLIC agentgpu_store agentgpu_static)

agentgpu_test(store_test
  SOURCES housekeeping_test.cpp identity_test.cpp layout_test.cpp model_test.cpp frame_handler_test.cpp runs_test.cpp
  LIBRARIES store_fixture)
