"""TCP connections between the hosts of a lab, which show what routers and firewalls do to them.

It listens on PORT, answers {} once it does, and then answers each line:
  dial IP SECONDS   with the name of who answered and the address that it saw, or with an error
  again SECONDS     likewise, on the connection that was dialled last
"""

import contextlib
import json
import socket
import sys
import threading

PORT = 4000


def serve(connection: socket.socket, caller: str) -> None:
    with connection, contextlib.suppress(OSError):
        while connection.recv(1):
            connection.sendall(json.dumps({"name": sys.argv[1], "saw": caller}).encode())


def accept(listener: socket.socket) -> None:
    while True:
        connection, (caller, _) = listener.accept()
        threading.Thread(target=serve, args=(connection, caller), daemon=True).start()


def main() -> None:
    threading.Thread(target=accept, args=(socket.create_server(("", PORT)),), daemon=True).start()
    print("{}", flush=True)
    for line in sys.stdin:
        verb, *address, seconds = line.split()
        try:
            if verb == "dial":
                connection = socket.create_connection((address[0], PORT), float(seconds))
            connection.settimeout(float(seconds))
            connection.sendall(b"?")
            print(connection.recv(1024).decode(), flush=True)
        except OSError as error:
            print(json.dumps({"error": type(error).__name__}), flush=True)


if __name__ == "__main__":
    main()
