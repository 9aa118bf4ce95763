#pragma once

#include "python/native/interpreter.h"

namespace ferrule::python {

/// Adds the classes `Publisher` and `Subscriber`.
void bind_publishing(nb::module_& module);

}  // namespace ferrule::python
