ferrule_layer(simd block_codec.cpp block_kernels.cpp factor.cpp hash.cpp kernels.cpp patch.cpp
  quantize.cpp reduce.cpp sparse.cpp sparse_codec.cpp sparse_kernels.cpp)
target_link_libraries(ferrule_simd PRIVATE hwy::hwy PkgConfig::xxhash)

# Every operation must round as written, even in a host project that builds with -ffast-math.
target_compile_options(ferrule_simd PRIVATE -fno-fast-math -ffp-contract=off)
# Highway includes each of these once for every target.
set_target_properties(ferrule_simd PROPERTIES UNITY_BUILD OFF)
