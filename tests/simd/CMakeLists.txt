add_executable(list_sets ../support/list_sets.cpp)
target_include_directories(list_sets PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(list_sets PRIVATE splitcore::splitcore GTest::gtest)

function(add_wrappers name header)
  add_library(wrappers_${name} OBJECT wrappers.cpp)
  target_include_directories(wrappers_${name} PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(wrappers_${name} PRIVATE WRAPPERS=${name} SPLITCORE_SIMD="${header}")
  target_compile_options(wrappers_${name} PRIVATE -Wno-psabi ${ARGN})
  target_link_libraries(splitcore_tests PRIVATE wrappers_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(widths 8 16)
  target_link_libraries(splitcore_tests PRIVATE model_sets)
  target_link_libraries(list_sets PRIVATE model_sets)
else()
  set(widths 4)
endif()

foreach(lanes IN LISTS widths)
  add_wrappers(model${lanes} simd/model.h -DMODEL -DSPLITCORE_LANES=${lanes})
endforeach()

# Compile wrappers.cpp for each instruction set, with the header and flags that its kernels use.
get_target_property(sources splitcore_kernels SOURCES)
list(FILTER sources INCLUDE REGEX /attention/)
list(FILTER sources EXCLUDE REGEX portable)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  string(REGEX REPLACE "_.*" "" base ${name})
  get_property(flags SOURCE ${source} TARGET_DIRECTORY splitcore_kernels
               PROPERTY COMPILE_OPTIONS)
  add_wrappers(${name} simd/${base}.h ${flags})
endforeach()

add_test(
  NAME kernels_export_only_their_tables
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:splitcore_kernels>" -P
          ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake)
