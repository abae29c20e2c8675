"""Selection of the proxy for an upstream, from HTTPS_PROXY, HTTP_PROXY and NO_PROXY."""

import ipaddress
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from callwright.errors import SetupError
from callwright.http_client.urls import parse_host


def select_proxy(url: str, has_credentials: bool) -> str | None:
    """Return the URL of the proxy for `url`, or None for a direct connection."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    proxy_url = getproxies().get(parts.scheme)
    if not proxy_url or is_local_host(host):
        return None
    host_and_port = parts.netloc.rpartition("@")[2]
    if proxy_bypass(host) or proxy_bypass(host_and_port):
        return None
    variable = f"{parts.scheme.upper()}_PROXY"
    if parts.scheme == "http" and has_credentials:
        raise SetupError(
            f"The proxy in {variable} would see the credentials for {host}, since http:// is not "
            f"encrypted. Use an https:// URL, or add {host} to NO_PROXY."
        )
    if "://" not in proxy_url:
        proxy_url = f"http://{proxy_url}"
    if not parse_host(proxy_url):  # The message omits the URL, which may hold a password.
        raise SetupError(f"{variable} must be an http:// or https:// URL.")
    return proxy_url


def is_local_host(host: str) -> bool:
    """Whether `host` names this machine, which a proxy would resolve to its own machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.removesuffix(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
