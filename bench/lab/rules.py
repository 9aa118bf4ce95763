"""The nftables rules of the lab's routers and firewalls."""

from collections.abc import Iterable

INSIDE = "inside"  # A router's device toward its own hosts.

# Like most home routers, it does not answer what nobody asked for, and it does not turn its own
# hosts' packets around when they dial its public address.
ROUTER = f"""
table ip router {{
    chain ports {{ type nat hook prerouting priority dstnat; }}
    chain outgoing {{ type nat hook postrouting priority srcnat; oifname != {INSIDE} masquerade; }}
    chain incoming {{ type filter hook input priority filter; policy drop; }}
}}
"""

VERDICTS = {"drop": "drop", "reject": "reject with tcp reset", "accept": "accept"}


def forwarded_port(port: int, address: str) -> str:
    return f"add rule ip router ports iifname != {INSIDE} tcp dport {port} dnat to {address}"


def firewall(action: str, allow: Iterable[int]) -> str:
    """Replaces any earlier one. It looks only at a connection's first packet, so needs no state."""
    if action not in VERDICTS:
        raise ValueError(f"a firewall can {', '.join(VERDICTS)}, but not '{action}'")
    chain = "ip firewall incoming"
    return "\n".join(
        [
            "add table ip firewall",
            f"add chain {chain} {{ type filter hook input priority filter; }}",
            f"flush chain {chain}",
            *(f"add rule {chain} tcp dport {port} accept" for port in allow),
            f"add rule {chain} iifname != lo tcp flags & (syn|ack) == syn {VERDICTS[action]}",
        ]
    )
