// What must hold for a state's memory before a sync, a publisher or a subscriber touches it.
#pragma once

#include "collectives/api/placement.h"
#include "collectives/calls/loan.h"
#include "collectives/calls/request.h"
#include "collectives/state/tensors.h"
#include "engine/base/diagnostics.h"

namespace ferrule {

inline Result<void> check_not_lent(const Tensors& tensors) {
  for (const Tensor& tensor : tensors.list) {
    if (Loan::covers(bytes_of(tensor.data))) {
      return invalid("the tensor \"{}\" is lent to an operation that has not been waited for",
                     tensor.name);
    }
  }
  return {};
}

inline Result<Placement> placement_of(const Tensors& tensors) {
  Placement placement;
  for (const Tensor& tensor : tensors.list) {
    if (const auto placed = placement.add(as_borrow(tensor.data), "tensor"); !placed) {
      return make_error(placed.error().code, "\"{}\": {}", tensor.name, placed.error().message);
    }
  }
  return placement;
}

}  // namespace ferrule
