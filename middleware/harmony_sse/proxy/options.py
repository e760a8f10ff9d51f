"""The proxy's own options. They reach its workers as HARMONY_SSE_* variables."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import urlsplit

from ..settings import PREFIX, checked, environment, setting
from .access import is_loopback


@dataclass(frozen=True, kw_only=True, slots=True)
class ProxyOptions:
    upstream: str = setting("", "The engine's URL, with or without /v1.")
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8080, "The port to listen on.")
    workers: int = setting(1, "Worker processes.", least=1)
    grpc_port: int = setting(0, "Also serve gRPC on this port; 0 for none.")
    connect_timeout: float = setting(10.0, "Seconds to connect to the upstream; 0 for no limit.")
    read_timeout: float = setting(0.0, "Seconds that the upstream may be silent; 0 for no limit.")
    drain_timeout: float = setting(25.0, "Seconds that open streams get to finish after SIGTERM.")
    upstream_key: str = setting("", "The upstream's key, sent in place of any client's.", secret=True)
    client_key: str = setting("", "The key that clients must send.", secret=True)
    ca_file: str = setting("", "Certificates to trust for an https upstream, in place of the system's.")
    log_level: str = setting("info", "The least level that is logged.", ("debug", "info", "warning", "error"))
    log_format: str = setting("text", "The form of the log's lines.", ("text", "json"))

    def __post_init__(self) -> None:
        for option in fields(self):
            object.__setattr__(self, option.name, checked(option, getattr(self, option.name)))
        if not self.upstream:
            raise ValueError(f"give the engine's URL with --upstream or {PREFIX}UPSTREAM")
        if max(self.port, self.grpc_port) > 65535:
            raise ValueError("a port must be 65535 or less")
        object.__setattr__(self, "upstream", base_url(self.upstream))
        for whose, key in (("upstream's", self.upstream_key), ("clients'", self.client_key)):
            if not (key.isascii() and key.isprintable()):
                raise ValueError(f"the {whose} key holds a character that no header can")
        if self.upstream_key and not self.client_key and not is_loopback(self.host):
            raise ValueError(
                f"anyone who can reach {self.host} could spend the upstream's key: "
                f"set --client-key ({PREFIX}CLIENT_KEY), or listen on 127.0.0.1"
            )
        tls_trusting(self.ca_file)

    @classmethod
    def load(cls) -> ProxyOptions:
        found: dict[str, Any] = environment()
        return cls(**{option.name: found[option.name] for option in fields(cls) if option.name in found})


def tls_trusting(ca_file: str) -> ssl.SSLContext | None:
    """None for the system's certificates."""
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else None
    except OSError as error:
        raise ValueError(f"--ca-file cannot be read as PEM certificates: {error.strerror}") from None


def base_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    # The URL is not quoted back, as it may hold a password.
    if not valid:
        raise ValueError("the upstream must be an http or https URL, such as http://127.0.0.1:8000")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("the upstream URL must hold no credentials and no query; clients send their own")
    path = parts.path.rstrip("/")
    return f"{parts.scheme}://{parts.netloc}{path}"
