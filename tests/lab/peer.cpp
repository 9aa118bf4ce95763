// A peer for the lab's tests. It joins, obeys each line of its standard input, and answers the join
// and each line with one line of JSON. A failure is answered with {"error": MESSAGE}.
//
//   all_reduce BYTES, admit, optimize_ring, flows
#include <ferrule/ferrule.h>

#include <CLI/CLI.hpp>
#include <iostream>
#include <nlohmann/json.hpp>

namespace {

using ferrule::Communicator;
using nlohmann::json;

// Element i of a peer is (i + 1) times its id, so a slice that is lost, misplaced or reduced twice
// shows in the sum.
json reduce_and_check(Communicator& communicator, std::size_t bytes) {
  std::vector<std::uint64_t> data(bytes / sizeof(std::uint64_t));
  const std::uint64_t own_id = communicator.members()->at(communicator.rank()).id;
  for (std::size_t i = 0; i < data.size(); ++i) data[i] = (i + 1) * own_id;
  const ferrule::Report report =
      communicator
          .all_reduce(ferrule::borrow_mut(data), ferrule::Op::sum, {ferrule::OnPeerLoss::retry})
          .wait()
          .value();
  std::uint64_t ids = 0;
  for (const ferrule::Peer& peer : *report.contributors) ids += peer.id;
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < data.size(); ++i) wrong += data[i] != (i + 1) * ids ? 1 : 0;
  return {{"wrong", wrong},
          {"peers", report.peers()},
          {"attempts", report.attempts},
          {"epoch", report.epoch},
          {"failovers", communicator.statistics().failovers}};
}

json describe_flows(const Communicator& communicator) {
  json flows = json::array();
  for (const ferrule::Flow& flow : communicator.flows()) {
    flows.push_back({{"peer", flow.peer.name},
                     {"epoch", flow.epoch},
                     {"stream", flow.stream},
                     {"path", name_of(flow.path)},
                     {"bytes_sent", flow.samples.back().bytes_sent}});
  }
  return {{"flows", flows}};
}

json obey(Communicator& communicator, const std::string& command) {
  const std::string verb = command.substr(0, command.find(' '));
  if (verb == "all_reduce") {
    return reduce_and_check(communicator, std::stoull(command.substr(verb.size())));
  }
  if (verb == "admit") return {{"admitted", communicator.admit_peers().value()}};
  if (verb == "optimize_ring") return {{"ring", communicator.optimize_ring().value().ring}};
  if (verb == "flows") return describe_flows(communicator);
  return {{"error", "unknown command " + verb}};
}

void answer(const json& value) { std::cout << value << std::endl; }

}  // namespace

int main(int argc, char** argv) {
  ferrule::JoinOptions options;
  CLI::App app("A peer for the lab's tests");
  app.add_option("--master", options.master)->required();
  app.add_option("--peers", options.min_peers);
  app.add_option("--name", options.name);
  app.add_option("--rank-key", options.rank_key);
  app.add_option("--advertise", options.advertise);
  app.add_option("--backup", options.backup);
  app.add_option("--peer-timeout-ms", options.peer_timeout);
  app.add_option("--master-timeout-ms", options.master_timeout);
  CLI11_PARSE(app, argc, argv);

  auto communicator = Communicator::join(options);
  if (!communicator) {
    answer({{"error", communicator.error().message}});
    return EXIT_FAILURE;
  }
  answer({{"rank", communicator->rank()}});
  for (std::string command; std::getline(std::cin, command);) {
    try {
      answer(obey(*communicator, command));
    } catch (const ferrule::Exception& error) {
      answer({{"error", error.what()}});
    }
  }
}
