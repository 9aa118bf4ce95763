#include <ferrule/ferrule.h>

#include <cstdio>
#include <vector>

int main() {
  auto comm = ferrule::Communicator::join({.min_peers = 2, .port = 0}).value();
  std::vector<float> values(1000, 1);
  comm.all_reduce(ferrule::borrow_mut(values), ferrule::Op::sum).wait().value();
  std::printf("%g\n", values.back());
}
