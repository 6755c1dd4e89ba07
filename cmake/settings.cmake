option(AGENTGPU_QUICK "Build quickly, for testing" OFF)
option(AGENTGPU_FUZZ "Build the fuzz targets with libFuzzer, which needs Clang" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# So that bin/ and lib/ can be copied to another machine together.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

include_directories(${PROJECT_SOURCE_DIR})

set(host "$<COMPILE_LANGUAGE:C,CXX>")
add_compile_options("$<${host}:-Wall;-Wextra;-Wshadow;-Wconversion;-Wno-sign-conversion>")
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  # Prefetches for writing. The x86-64 processors that lack the instruction ignore it.
  add_compile_options("$<${host}:-mprfchw>")
endif()
if(AGENTGPU_WERROR)
  add_compile_options("$<${host}:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()
if(AGENTGPU_QUICK OR AGENTGPU_SANITIZE)
  # Of the kernels, only the emulated one has them: the other is checked as it is shipped.
  add_compile_definitions("$<${host}:AGENTGPU_ASSERTIONS>")
  add_compile_options("$<${host}:-g1>")  # Files and lines for a backtrace.
endif()
if(AGENTGPU_SANITIZE)
  add_compile_options("$<${host}:-fsanitize=${AGENTGPU_SANITIZE};-fno-sanitize-recover=all>")
  # GCC does not instrument a memcpy that it inlines, and that is how ring slots are read.
  add_compile_options("$<${host}:-fno-builtin-memcpy>")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${AGENTGPU_SANITIZE})
  # ThreadSanitizer does not model fences. Ours order flags only, never data.
  add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-tsan>")
endif()
if(AGENTGPU_FUZZ)
  # Following every comparison in the libraries' loops would slow it down, and teach it nothing.
  file(CONFIGURE OUTPUT uncovered.txt CONTENT "src:/usr/include/*\nsrc:/usr/lib/*\n")
  add_compile_options(-fsanitize=fuzzer-no-link -fsanitize-coverage-ignorelist=${PROJECT_BINARY_DIR}/uncovered.txt)
endif()
include(cmake/unity.cmake)
if(AGENTGPU_QUICK)
  include(cmake/quick.cmake)
endif()
