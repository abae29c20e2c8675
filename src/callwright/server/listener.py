"""Creation of the listening socket."""

import ipaddress
import socket
import sys

from callwright.config import API_KEY_VARIABLE
from callwright.errors import SetupError

LISTEN_BACKLOG = 4096


def open_listener(host: str, port: int, *, has_api_key: bool) -> socket.socket:
    """Bind and listen before any model loads. Connections queue until the server accepts them.

    With SO_REUSEADDR several sockets can bind one port, so only `listen` claims it.
    """
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # The minimum is an IPv4 address if there is one. Containers often lack IPv6.
        family, _, _, _, address = min(addresses)
        if not has_api_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise SetupError(
                f"Other machines can reach {host}. Set {API_KEY_VARIABLE} to the key that "
                "clients must send, or use 127.0.0.1."
            )
        with socket.socket(family) as sock:
            if sys.platform != "win32":  # On Windows, this lets two servers share a port.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
            sock.listen(LISTEN_BACKLOG)
            return sock.dup()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "not a host name"
        raise SetupError(f"Cannot listen on {host!r}, port {port}: {cause}.") from None
