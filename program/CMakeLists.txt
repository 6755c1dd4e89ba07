# Each preset becomes a raw string literal. Adding or editing one configures again.
file(GLOB preset_files CONFIGURE_DEPENDS presets/*.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${preset_files})
set(presets "")
foreach(path IN LISTS preset_files)
  cmake_path(GET path STEM name)
  file(READ ${path} text)
  string(APPEND presets "Preset{\"${name}\", R\"toml(${text})toml\"},\n")
endforeach()
file(CONFIGURE OUTPUT presets.inc CONTENT "@presets@" @ONLY)

add_library(agentgpu_program STATIC
  assembler.cpp
  block.cpp
  compile.cpp
  expression.cpp
  library.cpp linker.cpp names.cpp
  parser.cpp
  presets.cpp
  program.cpp
  toml_limits.cpp
  source.cpp
  suggest.cpp
  verify.cpp)
target_include_directories(agentgpu_program PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(agentgpu_program PRIVATE fmt::fmt tomlplusplus::tomlplusplus xxhash::xxhash)
