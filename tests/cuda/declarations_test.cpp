// Checks at compile time that cuda/driver.h says what cuda.h says.
#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "cuda/driver.h"

namespace ferrule::cuda {
namespace {

/// The type with `int` in the place of an enumeration, which is passed in the same way.
template <class T>
struct Plain {
  using Type = T;
};

template <class T>
requires std::is_enum_v<T>
struct Plain<T> {
  static_assert(sizeof(T) == sizeof(int));
  using Type = int;
};

template <>
struct Plain<void> {
  using Type = void;
};

template <class T>
requires std::is_enum_v<T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};

template <class Outcome, class... Parameters>
struct Plain<Outcome (*)(Parameters...)> {
  using Type = typename Plain<Outcome>::Type (*)(typename Plain<Parameters>::Type...);
};

#define FERRULE_SPELL_EXPANDED(symbol) #symbol
// A name that cuda.h turns into another is that of an outdated version of the function.
#define FERRULE_CHECK_FUNCTION(name, symbol, ...)                                          \
  static_assert(std::is_same_v<Plain<decltype(&(symbol))>::Type, decltype(Driver::name)>); \
  static_assert(std::string_view(#symbol) == FERRULE_SPELL_EXPANDED(symbol));
FERRULE_CUDA_FUNCTIONS(FERRULE_CHECK_FUNCTION)

#define FERRULE_CHECK_CONSTANT(name, symbol, value) \
  static_assert((name) == static_cast<int>(symbol));
FERRULE_CUDA_CONSTANTS(FERRULE_CHECK_CONSTANT)

static_assert(std::is_same_v<DeviceAddress, CUdeviceptr>);

}  // namespace
}  // namespace ferrule::cuda
