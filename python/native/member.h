#pragma once

#include <ferrule/communicator.h>

#include "python/native/records.h"

namespace ferrule::python {

struct Member {
  explicit Member(Communicator joined) : comm(std::move(joined)) {}
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member() {
    destroy_unlocked([this] { comm.close(); });
  }

  Communicator comm;
  std::shared_ptr<Records> records = std::make_shared<Records>();
};

}  // namespace ferrule::python
