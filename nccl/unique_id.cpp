#include "nccl/unique_id.h"

#include <unistd.h>

#include <bit>
#include <cstring>
#include <system_error>

#include "nccl/failure.h"
#include "nccl/interfaces.h"
#include "nccl/masters.h"
#include "nccl/per_process.h"
#include "nccl/settings.h"
#include "nccl/text.h"

namespace ferrule::nccl {
namespace {

constexpr std::array<char, 6> id_mark = {'F', 'e', 'r', 'r', 'u', '1'};

/// It has only bytes, so it is the same on every CPU.
struct IdContents {
  std::array<char, 6> mark = id_mark;
  Venue venue{};
  std::uint8_t has_users_secret = 0;  // That one never travels in an id.
  Token group{};
  Token secret{};
  std::array<char, 56> master{};  // Room for the longest `[ipv6]:port`.
};

/// All ids of a process share it, so that one master serves them.
struct OwnSecret {
  Token token = random_token();
};

std::string fixed_address() {
  std::string address = environment_text("NCCL_COMM_ID");
  const std::size_t colon = address.rfind(':');
  const bool has_port = colon != std::string::npos && colon > 0 && colon + 1 < address.size() &&
                        address.find_first_not_of("0123456789", colon + 1) == std::string::npos;
  require(address.empty() || has_port,
          "NCCL_COMM_ID is \"{}\", and must be host:port or [ipv6]:port", address);
  return address;
}

std::string text_of(const Token& token) { return {token.begin(), token.end()}; }

void start_master_for(IdContents& contents, JoinOptions options, bool is_local) {
  if (!has_secret(options)) {
    contents.secret = per_process<OwnSecret>().token;
    options.secret = text_of(contents.secret);
  }
  const auto named = named_interface();
  const std::string host = named ? named->host : is_local ? "127.0.0.1" : best_interface().host;
  const auto hosted = host_master(host + ":0", options, Tenure::for_good);
  hosted->master.address().copy(contents.master.data(), contents.master.size() - 1);
}

/// The ranks would otherwise only see handshakes fail, or wait at different masters.
void check_same_settings(const IdContents& contents, const JoinOptions& options) {
  const auto check = [](bool there, bool here, std::string_view setting) {
    if (there == here) return;
    throw Failure(ncclInvalidUsage, "{} is set {}; give it to every rank or to none", setting,
                  here ? "here, and was not where the unique id was made"
                       : "where the unique id was made, and not here");
  };
  check(contents.has_users_secret != 0, has_secret(options), "FERRULE_SECRET");
  check(contents.venue == Venue::outside, !options.master.empty(), "FERRULE_MASTER");
  if (contents.venue == Venue::first_rank) check(true, !fixed_address().empty(), "NCCL_COMM_ID");
}

}  // namespace

Token random_token() {
  std::uint64_t bits[2];
  if (::getentropy(bits, sizeof(bits)) != 0) {
    throw std::system_error(errno, std::system_category(), "cannot draw random bytes");
  }
  Token token;
  fmt::format_to_n(token.data(), token.size(), "{:016x}{:016x}", bits[0], bits[1]);
  return token;
}

std::string group_of(const Token& token) { return "nccl-" + text_of(token); }

ncclUniqueId make_unique_id(bool is_local) {
  const JoinOptions options = options_from_environment();
  IdContents contents{.has_users_secret = has_secret(options), .group = random_token()};
  if (!is_local && !fixed_address().empty()) {
    // Each rank may make the id by itself, so nothing in it can be random.
    contents.group = {};
    contents.venue = Venue::first_rank;
  }
  if (!options.master.empty()) contents.venue = Venue::outside;
  if (contents.venue == Venue::maker) start_master_for(contents, options, is_local);
  return std::bit_cast<ncclUniqueId>(contents);
}

Invitation read_unique_id(const ncclUniqueId& id) {
  const auto contents = std::bit_cast<IdContents>(id);
  require(
      contents.mark == id_mark && contents.venue <= Venue::outside && contents.master.back() == 0,
      "the unique id does not come from Ferrule's ncclGetUniqueId; every rank must load this "
      "library");
  JoinOptions options = options_from_environment();
  check_same_settings(contents, options);
  options.group = contents.group == Token{} ? "nccl" : group_of(contents.group);
  if (contents.venue == Venue::maker) {
    options.master = contents.master.data();
    if (!has_secret(options)) options.secret = text_of(contents.secret);
  } else if (contents.venue == Venue::first_rank) {
    options.master = fixed_address();
    options.connect_timeout = options.join_timeout;  // Rank 0 may be the last to start.
  }
  if (options.encrypt && !has_secret(options)) {
    throw Failure(ncclInvalidUsage,
                  "encrypt=1 needs FERRULE_SECRET when NCCL_COMM_ID or FERRULE_MASTER is set");
  }
  return {contents.venue, contents.group == Token{}, std::move(options)};
}

}  // namespace ferrule::nccl
