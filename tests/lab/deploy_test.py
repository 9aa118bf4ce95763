"""The command lines of the files in deploy/, on hosts with IPv4, IPv6 or both."""

import contextlib
import http.client
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from host import MASTER, HostTest, main, quirk, shell

DEPLOY = Path(__file__).parents[2] / "deploy"
KUBERNETES = (DEPLOY / "kubernetes.yaml").read_text()
SECRET = "the secret of a test's run"
IPV4, IPV6 = "192.0.2.1", "[2001:db8::1]"

ADD_IPV4 = f"ip address add {IPV4} dev lo"
ADD_IPV6 = f"ip address add {IPV6.strip('[]')} dev lo nodad"
NO_IPV6 = "echo 1 >/proc/sys/net/ipv6/conf/lo/disable_ipv6"
HOSTS = {
    "both": (f"{ADD_IPV4}; {ADD_IPV6}; echo 1 >/proc/sys/net/ipv6/bindv6only", [IPV4, IPV6], {}),
    "IPv6 alone": (f"ip address del 127.0.0.1/8 dev lo; {ADD_IPV6}", [IPV6], {}),
    "IPv6 turned off": (f"{ADD_IPV4}; {NO_IPV6}", [IPV4], {}),
    "a kernel without IPv6": (ADD_IPV4, [IPV4], quirk("no_ipv6")),
}


class Deploy(HostTest):
    def hosts(self) -> Iterator[list[str]]:
        """Moves to each kind of host in turn, and yields its addresses."""
        for name, (script, addresses, environment) in HOSTS.items():
            print(f"On a host with {name}", flush=True)
            self.new_host()
            shell(script)
            self.environment |= environment | {"FERRULE_SECRET": SECRET}
            yield addresses

    def assert_reached(self, addresses: list[str]) -> None:
        for address in addresses:
            self.succeed("ferrule", "status", "--master", address)

    def test_docker(self) -> None:
        (command,) = re.findall(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
        for addresses in self.hosts():
            self.start_master(*json.loads(command))
            self.assert_reached(addresses)

    def test_systemd(self) -> None:
        (line,) = re.findall(r"ExecStart=(.*)", (DEPLOY / "ferrule-master.service").read_text())
        self.assertNotIn("%d", line, "systemd knows it only from version 251 on")
        (self.folder / "secret").write_text(SECRET)
        command = shlex.split(line.replace("${CREDENTIALS_DIRECTORY}", str(self.folder)))
        for addresses in self.hosts():
            self.start_master("env", "--unset=FERRULE_SECRET", *command)
            self.assert_reached(addresses)

    def test_kubernetes(self) -> None:
        command, probe = map(json.loads, re.findall(r"command: (.*)", KUBERNETES))
        for addresses in self.hosts():
            self.assertNotEqual(self.finish(*probe).returncode, 0)
            self.start_master(*command)
            self.succeed(*probe)
            self.assert_reached(addresses)

    def test_kubernetes_leaves_a_dead_node(self) -> None:
        toleration = r"key: (\S+)\s+operator: Exists\s+effect: NoExecute\s+tolerationSeconds: (\d+)"
        seconds = dict(re.findall(toleration, KUBERNETES))
        for taint in ("unreachable", "not-ready"):
            self.assertLessEqual(int(seconds[f"node.kubernetes.io/{taint}"]), 60)

    def test_page_and_peers(self) -> None:
        for addresses in self.hosts():
            self.start_master(*MASTER, "--listen", "[::]", "--http", "[::]:8080")
            peers = [
                self.start("ferrule-lab-peer", "--master", address, "--peers", 2)
                for address in (addresses[0], addresses[-1])
            ]
            for peer in peers:
                self.assertIn("rank", json.loads(peer.stdout.readline()))
                print("all_reduce 1024", file=peer.stdin, flush=True)
            for peer in peers:
                self.assertEqual(json.loads(peer.stdout.readline()).get("wrong"), 0)
            for address in addresses:
                with contextlib.closing(http.client.HTTPConnection(f"{address}:8080")) as page:
                    page.request("GET", "/status.json")
                    self.assertEqual(len(json.load(page.getresponse())["peers"]), 2)


if __name__ == "__main__":
    main()
