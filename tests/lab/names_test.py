"""Finding the master by its name, with a name server of the test's own."""

import json
import socket
import struct
import threading
import time
from pathlib import Path

from host import MASTER, HostTest, main, quirk, shell
from lab import wait_until
from support import TIMEOUT_S

NAME = "master.test"
# The resolver keeps these in their order, since they are equally near.
FIRST, SECOND, THIRD = "127.0.0.4", "127.0.0.5", "127.0.0.6"
MAX_QUERIES = 1000


class Names(HostTest):
    def setUp(self) -> None:
        super().setUp()
        files = {
            "hosts": "127.0.0.1 localhost",
            "resolv.conf": "nameserver 127.0.0.1",
            "nsswitch.conf": "hosts: files dns",
        }
        for name, text in files.items():
            (self.folder / name).write_text(f"{text}\n")
            shell(f"mount --bind {self.folder / name} /etc/{name}")
            self.addCleanup(shell, f"umount /etc/{name}")
        shell("[ ! -d /run/nscd ] || mount -t tmpfs none /run/nscd")
        self.addresses = [FIRST]
        self.queries_to_lose = 0
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind(("127.0.0.1", 53))
        threading.Thread(target=self.serve_names, args=[server], daemon=True).start()

    def serve_names(self, server: socket.socket) -> None:
        for _ in range(MAX_QUERIES):
            query, client = server.recvfrom(512)
            if self.queries_to_lose > 0:
                self.queries_to_lose -= 1
                continue
            question = query[12 : query.index(0, 12) + 5]
            addresses = self.addresses if question.endswith(b"\0\1\0\1") else []  # Type A.
            answer = query[:2] + struct.pack("!5H", 0x8180, 1, len(addresses), 0, 0) + question
            for address in addresses:
                answer += struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
            server.sendto(answer, client)

    def listen_in_silence(self, address: str, *, connects: bool) -> None:
        """Like a master that is frozen if it `connects`, and else like a host that is down."""
        self.enterContext(socket.create_server((address, 48148), backlog=16 if connects else 0))
        if not connects:
            # The kernel drops the packets for a listener whose queue is full.
            self.enterContext(socket.create_connection((address, 48148)))

    def test_silent_addresses(self) -> None:
        self.addresses = [FIRST, SECOND, THIRD]
        self.listen_in_silence(FIRST, connects=False)
        self.listen_in_silence(SECOND, connects=True)
        master = self.start_master(*MASTER, "--listen", THIRD)
        self.assertEqual(self.join(NAME, "--name", "racer")[1], {"rank": 0})

        # Taken in turn, the two would cost the status 6 s, and the peer's next connection too.
        began = time.monotonic()
        master.kill()
        master.wait()
        self.start_master(*MASTER, "--listen", THIRD)
        self.succeed("ferrule", "status", "--master", NAME)
        status = ["ferrule", "status", "--master", THIRD]
        wait_until(lambda: "racer" in self.succeed(*status), "the peer to come back")
        self.assertLess(time.monotonic() - began, 5)

    def test_late_master_beside_a_silent_address(self) -> None:
        self.addresses = [FIRST, SECOND]
        self.listen_in_silence(FIRST, connects=False)
        with socket.create_server((SECOND, 48148)) as dying:
            peer = self.start("ferrule-lab-peer", "--master", NAME)
            dying.settimeout(TIMEOUT_S)
            dying.accept()[0].close()
        self.start_master(*MASTER, "--listen", SECOND)
        self.assertEqual(json.loads(peer.stdout.readline()), {"rank": 0})

    def test_each_address_is_named(self) -> None:
        self.addresses = [FIRST, SECOND]
        error = self.finish("ferrule", "status", "--master", NAME).stderr
        self.assertRegex(error, f"refused at {FIRST}:48148; .*refused at {SECOND}:48148")

    def test_lost_query(self) -> None:
        self.start_master(*MASTER, "--listen", FIRST)
        self.queries_to_lose = 1
        self.assertEqual(self.join(NAME)[1], {"rank": 0})
        self.assertEqual(self.queries_to_lose, 0)

    def test_silent_name_server(self) -> None:
        self.queries_to_lose = MAX_QUERIES
        peer = self.start("ferrule-lab-peer", "--master", NAME)
        most_threads = 0
        while peer.poll() is None:
            most_threads = max(most_threads, len(list(Path(f"/proc/{peer.pid}/task").iterdir())))
            time.sleep(0.1)
        self.assertRegex(peer.stdout.read(), f"the name server did not answer for .*{NAME}")
        self.assertEqual(most_threads, 5)  # The program's own, its reactor and three resolvers.

    def test_resolver_without_memory(self) -> None:
        self.start_master(*MASTER, "--listen", FIRST)
        self.environment |= quirk("starved_resolver")
        self.assertEqual(self.join(NAME)[1], {"rank": 0})


if __name__ == "__main__":
    main()
