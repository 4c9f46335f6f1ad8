# One source file for each instruction set. Only these get its flags.
add_library(splitcore_kernels OBJECT kernels/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(splitcore_kernels PRIVATE kernels/avx2.cpp)
  set_source_files_properties(kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()
target_include_directories(splitcore_kernels PRIVATE .)
target_compile_options(splitcore_kernels PRIVATE -ffp-contract=fast)

add_library(
  splitcore STATIC
  api/attention.cpp
  api/check_batch.cpp
  api/check_call.cpp
  api/check_inputs.cpp
  api/check_operand.cpp
  api/check_split.cpp
  api/machine.cpp
  api/merge.cpp
  api/plan.cpp
  api/plan_json.cpp
  api/quantize.cpp
  api/split.cpp
  api/write_kv.cpp
  core/check.cpp
  core/overlap.cpp
  core/sort_ranges.cpp
  core/tensor.cpp
  cpu/block_panels.cpp
  cpu/convert.cpp
  cpu/item_runner.cpp
  cpu/key_tile.cpp
  cpu/merge_results.cpp
  cpu/non_finite_values.cpp
  cpu/output.cpp
  cpu/row_encoder.cpp
  cpu/row_reader.cpp
  cpu/run_passes.cpp
  cpu/run_split.cpp
  cpu/score_terms.cpp
  cpu/strided_matrix.cpp
  cpu/tile_mask.cpp
  cpu/tile_place.cpp
  cpu/tiling.cpp
  geometry/band.cpp
  kernels/dispatch.cpp
  plan/partition.cpp
  plan/passes.cpp
  plan/row_blocks.cpp
  plan/schedule.cpp
  plan/split_schedule.cpp
  plan/tile_line.cpp
  runtime/cpu_features.cpp
  runtime/executor.cpp
  runtime/thread_count.cpp
  $<TARGET_OBJECTS:splitcore_kernels>)
add_library(splitcore::splitcore ALIAS splitcore)
target_compile_features(splitcore PUBLIC cxx_std_20)
target_compile_definitions(splitcore PRIVATE SPLITCORE_VERSION="${PROJECT_VERSION}")
target_include_directories(
  splitcore
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE .)
target_link_libraries(splitcore PRIVATE OpenMP::OpenMP_CXX Threads::Threads)
set_target_properties(splitcore splitcore_kernels PROPERTIES CXX_VISIBILITY_PRESET hidden)
