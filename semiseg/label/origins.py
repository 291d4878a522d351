"""Detects requests from web pages. The server has no authentication, so it rejects them."""

import socket
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit


def get_rejection_reason(headers: Mapping[str, str], host: str) -> str | None:
    """Return why a server that listens on `host` rejects a request with `headers`, or None if it accepts it."""
    if "origin" in headers or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return "This server accepts no requests from web pages."
    # DNS rebinding: a page's host name can resolve to this machine, so that its requests appear same-origin.
    try:
        name = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        if name not in ("localhost", host.lower(), socket.gethostname().lower()):
            ip_address(name)
    except ValueError:
        return "Connect to this server by its address, as localhost, or by the name given as --host."
    return None
