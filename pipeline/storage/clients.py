"""Which transport serves a location. Locations with equal options share one."""

import os
from collections import defaultdict

from pipeline.storage.location import Location, is_hub_link, is_web, scheme_of
from pipeline.storage.recent import Recent
from pipeline.storage.transport import Transport

# By process: a client must not be used after a fork, nor freed, which would close the parent's.
_transports: dict[int, Recent[Transport]] = defaultdict(lambda: Recent(1024))


def transport_for(location: Location) -> Transport:
    scheme, options = scheme_of(location.url), location.storage.options
    # Imported here, because these libraries take most of a second to load.
    kind: type[Transport]
    if scheme in ("s3", "s3a"):
        from pipeline.storage.s3 import S3 as kind
    elif scheme == "oss":
        from pipeline.storage.oss import Oss as kind
    elif scheme == "hf" and not location.url.startswith("hf://buckets/"):  # which have another API
        from pipeline.storage.hub import Hub as kind
    elif is_hub_link(location.url):
        from pipeline.storage.hub import HubLinks as kind
    elif is_web(location.url):
        from pipeline.storage.web import Web as kind
    else:
        from pipeline.storage.generic import Generic as kind

    key = kind, repr(options), *map(os.environ.get, kind.variables)
    return _transports[os.getpid()].get(key, lambda: kind(options))
