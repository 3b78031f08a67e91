"""Who may call: bearer tokens, and the checks that keep other sites' web pages out."""

import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache

from rtd.access import Grant, Scope, Tokens
from rtd.errors import ForbiddenError, UnauthenticatedError
from rtd.server.config import Config


class Access:
    """The rules at one moment. Making one reads the tokens file."""

    def __init__(self, config: Config) -> None:
        self.tokens = Tokens(config.tokens_file)
        self._hosts = frozenset({"localhost", config.listen.host, *config.allowed_hosts})

    def admit(self, headers: Mapping[str, str], needed: Scope) -> Grant:
        """What a request with these headers may do. Raises unless that includes the scope `needed` on some table."""
        self._check_site(headers, needed)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        grant = self.tokens.grant_of(token.strip() if scheme.lower() == "bearer" else "")
        if needed is Scope.PUBLIC or grant.rules:
            grant.check_anywhere(needed)
            return grant
        if "authorization" in headers:
            raise UnauthenticatedError("the token is not known")
        raise UnauthenticatedError("this daemon needs a token; send the header 'Authorization: Bearer <token>'")

    def _check_site(self, headers: Mapping[str, str], needed: Scope) -> None:
        host = headers.get("host", "localhost").lower()
        # A page can point its own DNS name at this machine, and so become same-origin. It cannot come by a token.
        if not self.tokens.are_needed and not _is_own_host(host, self._hosts):
            raise ForbiddenError(f"the host {host!r} is not known here; add its name to allowed_hosts, or use tokens")
        origin = headers.get("origin")
        foreign_origin = origin is not None and origin.lower().partition("://")[2] != host
        # Images, scripts and links carry no Origin.
        foreign_fetch = needed is not Scope.PUBLIC and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign_origin or foreign_fetch:
            raise ForbiddenError("requests from other sites' web pages are refused")


@lru_cache(64)
def _is_own_host(header: str, names: frozenset[str]) -> bool:
    name = re.sub(r":[0-9]*$", "", header)
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return name in names
    return True
