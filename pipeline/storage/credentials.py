"""The rule that a credential goes only to the host that it was given for.

Every transport is built from `options_for`, and a redirect to another host is followed with
`harmless` options. Any option or header may be a credential, so these list what is known not to be.
"""

from collections.abc import Mapping
from typing import Any

from pipeline.storage.options import Storage
from pipeline.storage.urls import LOCAL, is_hub_link, is_web, site_of

# A proxy's credentials are among them, because only the proxy sees those.
_HARMLESS_OPTIONS = {
    *("allow_redirects", "timeout", "ssl", "verify_ssl", "trust_env", "connector"),
    *("proxy", "proxy_auth", "proxy_headers"),
}
_HARMLESS_HEADERS = {"accept", "accept-language", "referer", "user-agent"}


def options_for(url: str, storage: Storage) -> Mapping[str, Any]:
    """Returns the options with which to request `url`."""
    options = storage.options
    if not options or _was_given_for(url, storage):
        return options
    if _is_on_the_hub(url):
        return harmless(options) | _for_the_hub(url, options)
    return harmless(options) if is_web(url) else {}


def harmless(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the HTTP options that may be used with any host."""
    kept = {name: value for name, value in options.items() if name in _HARMLESS_OPTIONS}
    if "connector" in kept:
        kept["connector_owner"] = False  # the session with all the options closes it
    if options.get("headers"):
        headers = dict(options["headers"])
        kept["headers"] = {n: v for n, v in headers.items() if n.lower() in _HARMLESS_HEADERS}
    if options.get("client_kwargs"):
        kept["client_kwargs"] = harmless(options["client_kwargs"])
    return kept


def _was_given_for(url: str, storage: Storage) -> bool:
    home, site = storage.given_for, site_of(url)
    if home is None or home.includes(url):
        return True
    if home != LOCAL and home.kind != site.kind:
        return False  # one kind of store cannot use the options of another
    if any(site_of(place).includes(url) for place in storage.trusted):
        return True
    # A file on disk needs no options, so they are for the store that it lists. That is safe if the
    # options choose the store's host, as S3's do, and not the URL.
    return home == LOCAL and not site.host and not _is_on_the_hub(url)


def _is_on_the_hub(url: str) -> bool:
    return url.startswith("hf://") or is_hub_link(url)


def _for_the_hub(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are evidently the Hub's. S3 and Cloud Storage have a `token` too."""
    kept = {}
    token = options.get("token")
    if isinstance(token, bool) or str(token).startswith("hf_"):
        kept["token"] = token
    if "endpoint" in options and not is_web(url):
        kept["endpoint"] = options["endpoint"]
    return kept
