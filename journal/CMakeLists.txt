add_library(agentgpu_journal STATIC copy.cpp disk.cpp file.cpp format.cpp memory_disk.cpp reader.cpp writer.cpp)
target_link_libraries(agentgpu_journal PRIVATE fmt::fmt uring::uring xxhash::xxhash Threads::Threads)
