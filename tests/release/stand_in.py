"""Either end of a connection to a master, which sends the bytes that it is given.

With a secret it speaks TLS as the first release did. That goes through the `openssl` command, and
not through Ferrule, so that a change to the handshake cannot change both ends at once.
"""

import contextlib
import hashlib
import os
import select
import socket
import subprocess

HEADER_BYTES = 32
MAGIC = b"\xfe\xe7"
PATIENCE_S = 60


class End:
    def __init__(self, incoming, send):
        self._incoming, self._unread, self.send = incoming, b"", send

    def _read_more(self):
        assert select.select([self._incoming], [], [], PATIENCE_S)[0], "the other end is silent"
        more = os.read(self._incoming.fileno(), 4096)
        assert more, f"the other end closed after {self._unread}"
        self._unread += more

    def read_through(self, marker):
        while marker not in self._unread:
            self._read_more()
        before, _, self._unread = self._unread.partition(marker)
        return before

    def read_header(self, after_text=False):
        """`openssl s_server` describes the handshake before it prints what it receives."""
        if after_text:
            self.read_through(MAGIC)
            self._unread = MAGIC + self._unread
        while len(self._unread) < HEADER_BYTES:
            self._read_more()
        return self._unread[:HEADER_BYTES]


@contextlib.contextmanager
def _openssl(secret, *arguments):
    key = hashlib.sha256(secret.encode()).hexdigest()
    flags = ["-tls1_3", "-ciphersuites", "TLS_AES_128_GCM_SHA256", "-psk_identity", "run"]
    with subprocess.Popen(
        ["openssl", *arguments, *flags, "-psk", key],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as process:
        try:
            yield End(process.stdout, process.stdin.write)
        finally:
            process.kill()


def ask(address, secret, hello):
    """Plays a client, and returns the first header that the master answers with."""
    with contextlib.ExitStack() as stack:
        if secret:
            end = stack.enter_context(_openssl(secret, "s_client", "-quiet", "-connect", address))
        else:
            connection = stack.enter_context(socket.create_connection(address.split(":")))
            end = End(connection, connection.sendall)
        end.send(hello)
        return end.read_header()


def answer(command, secret, reply):
    """Plays the master of a client, whose address it gets from FERRULE_MASTER.

    Returns the first header that the client sent, its exit status and its standard error.
    """
    with contextlib.ExitStack() as stack:
        if secret:
            flags = ["-nocert", "-num_tickets", "0", "-accept", "127.0.0.1:0"]
            end = stack.enter_context(_openssl(secret, "s_server", *flags))
            end.read_through(b"ACCEPT ")
            address = end.read_through(b"\n").decode()
        else:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.settimeout(PATIENCE_S)
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        environment = os.environ | {"FERRULE_MASTER": address, "FERRULE_SECRET": secret}
        client = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        stack.enter_context(client)
        stack.callback(client.kill)
        if not secret:
            connection = stack.enter_context(listener.accept()[0])
            end = End(connection, connection.sendall)
        hello = end.read_header(after_text=bool(secret))
        end.send(reply)
        if not secret:
            connection.close()
        error = client.communicate(timeout=PATIENCE_S)[1]
        return hello, client.returncode, error
