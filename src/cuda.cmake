# The CUDA kernels: every .cu file under src.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
add_library(splitcore_cuda OBJECT ${sources})
target_include_directories(splitcore_cuda PRIVATE . ${PROJECT_SOURCE_DIR}/include)
# The architectures are given as flags, because CMake does not know sm_90a before 3.26.
set_target_properties(splitcore_cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden)
list(GET SPLITCORE_CUDA_ARCHITECTURES 0 oldest)
list(TRANSFORM SPLITCORE_CUDA_ARCHITECTURES REPLACE "(.+)" "-gencode=arch=compute_\\1,code=sm_\\1"
     OUTPUT_VARIABLE machine_code)
target_compile_options(
  splitcore_cuda
  PRIVATE ${machine_code} -gencode=arch=compute_${oldest},code=compute_${oldest}
          # A row must round the same way in every kernel that may finish it. So nvcc may not fuse
          # multiplications and additions, and the kernels call fmaf where they want that.
          --fmad=false
          -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
