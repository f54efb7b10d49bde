"""Who may call the server."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from moeforge.serving.errors import ApiError
from moeforge.serving.options import KEY_VARIABLE, Options


def check_access(headers: Mapping[str, str], options: Options) -> None:
    if options.api_key:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), options.api_key.encode()):
            message = 'The API key is missing or wrong. Send the header "Authorization: Bearer KEY".'
            raise ApiError(401, message, code="invalid_api_key")
        return
    # Loopback keeps out other machines, but not the web pages that are open on this one. A page can post across
    # origins, or point a name of its own at 127.0.0.1. It can forge neither of these headers.
    if not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
        raise ApiError(403, f"Without an API key, the Host header must name loopback. Start with {KEY_VARIABLE} set.")
    if "origin" in headers and headers["origin"] not in options.allowed_origins:
        raise ApiError(403, "Web pages of this origin may not call the server. Start it with --allow-origin.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
