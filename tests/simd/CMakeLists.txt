add_executable(simd_tests
  arithmetic_test.cpp factor_test.cpp float8_test.cpp float_mode_test.cpp layout_test.cpp
  patch_test.cpp quantize_test.cpp reference.cpp sparse_test.cpp support.cpp)
target_link_libraries(simd_tests PRIVATE ferrule_simd hwy::hwy GTest::gtest_main)
target_compile_options(simd_tests PRIVATE -fno-fast-math -ffp-contract=off)
gtest_discover_tests(simd_tests)
