add_library(agentgpu_channel STATIC channel.cpp channel_inputs.cpp key.cpp)
target_include_directories(agentgpu_channel PUBLIC include)
target_link_libraries(agentgpu_channel PUBLIC agentgpu_shm PRIVATE Boost::headers)

add_library(agentgpu_connection STATIC admin.cpp connection.cpp fork.cpp)
target_include_directories(agentgpu_connection PUBLIC include)
target_link_libraries(agentgpu_connection PUBLIC agentgpu_shm)

add_library(agentgpu_static STATIC
  api.cpp attachment.cpp batch.cpp error.cpp handshake.cpp query.cpp reattachment.cpp reconnector.cpp store.cpp
  waker.cpp)
target_include_directories(agentgpu_static PUBLIC include)
target_link_libraries(agentgpu_static PRIVATE agentgpu_channel agentgpu_connection)

add_library(agentgpu SHARED $<TARGET_OBJECTS:agentgpu_static>)
target_include_directories(agentgpu PUBLIC include)
target_link_libraries(agentgpu PRIVATE agentgpu_channel agentgpu_connection)
target_link_options(agentgpu PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(agentgpu PROPERTIES LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION} SOVERSION 0)
