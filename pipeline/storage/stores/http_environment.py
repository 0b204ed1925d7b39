"""Reads the proxy variables and `~/.netrc`.

aiohttp can do this itself, but it uses other threads for it on every request. It also fails when
netrc has an entry for a host and the request has an Authorization header.
"""

import netrc
import os
import time
from functools import lru_cache
from typing import NamedTuple
from urllib.request import getproxies, proxy_bypass

from yarl import URL


class Settings(NamedTuple):
    proxy: URL | None = None
    login: tuple[str, str] | None = None


def settings_for(url: URL) -> Settings:
    return _settings(url.scheme, url.host or "", url.port, int(time.monotonic()))


def with_login(url: URL, login: tuple[str, str] | None) -> URL:
    return url.with_user(login[0]).with_password(login[1]) if login and not url.user else url


@lru_cache(256)
def _settings(scheme: str, host: str, port: int, second: int) -> Settings:
    """`port` and `second` are only cache keys, so a result serves one server for one second."""
    named = getproxies().get(scheme)
    # As in aiohttp, a proxy that itself needs TLS is ignored.
    if not named or named.startswith("https:") or proxy_bypass(host):
        return Settings(None, _login(host))
    proxy = URL(named if "://" in named else f"http://{named}")
    return Settings(with_login(proxy, _login(proxy.host or "")), _login(host))


def _login(host: str) -> tuple[str, str] | None:
    path = os.environ.get("NETRC", os.path.expanduser("~/.netrc"))
    try:
        # Not `authenticators`: it falls back on the `default` entry, which any host would get.
        entry = netrc.netrc(path).hosts.get(host) if host != "default" else None
    except (OSError, netrc.NetrcParseError):
        return None
    return entry and (entry[0] or entry[1] or "", entry[2] or "")
