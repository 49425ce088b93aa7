"""Restricting connections to the addresses that a policy allows, after the host name is resolved."""

import ipaddress
import socket
from collections.abc import Callable
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from pipeline.readers.urls.failure import DownloadFailure

type AddressPolicy = Callable[[str], bool]  # whether an IP address may be connected to

_NAT64_NETWORK = ipaddress.IPv6Network("64:ff9b::/96")
_AZURE_HOST_ADDRESS = ipaddress.IPv4Address("168.63.129.16")  # in a public range, but it reaches the VM's own host


def is_public_address(text: str) -> bool:
    """Return whether an IP address is global and unicast. An IPv6 address that embeds an IPv4 one is judged by that."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in _NAT64_NETWORK:
            return is_public_address(str(ipaddress.IPv4Address(address.packed[-4:])))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved or address == _AZURE_HOST_ADDRESS)


def resolve_allowed_addresses(host: str, policy: AddressPolicy) -> list[str]:
    """Return the addresses of `host`. Raise DownloadFailure if `policy` refuses any, and OSError if it has none."""
    results = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(result[4][0]) for result in results))
    for address in addresses:
        if not policy(address):
            raise DownloadFailure(f"refused the private address {address}; `allow_private_urls: true` permits it")
    return addresses


def _open_socket(connection: Any, policy: AddressPolicy) -> socket.socket:
    """Connect to an address that was checked, so that a second DNS lookup cannot substitute another."""

    def connect_to(address: str) -> socket.socket:
        return urllib3.util.connection.create_connection(
            (address, connection.port), connection.timeout, socket_options=connection.socket_options
        )

    *addresses, last_address = resolve_allowed_addresses(connection.host, policy)
    for address in addresses:
        try:
            return connect_to(address)
        except OSError:
            continue
    return connect_to(last_address)


def restrict_connections(manager: urllib3.PoolManager, policy: AddressPolicy) -> None:
    """Make every connection of `manager` obey `policy`. urllib3's connections create their socket in `_new_conn`."""

    class RestrictedConnection(HTTPConnection):
        def _new_conn(self) -> socket.socket:
            return _open_socket(self, policy)

    class RestrictedTlsConnection(HTTPSConnection):
        def _new_conn(self) -> socket.socket:
            return _open_socket(self, policy)

    class RestrictedPool(urllib3.HTTPConnectionPool):
        ConnectionCls: Any = RestrictedConnection

    class RestrictedTlsPool(urllib3.HTTPSConnectionPool):
        ConnectionCls: Any = RestrictedTlsConnection

    pool_classes: Any = {"http": RestrictedPool, "https": RestrictedTlsPool}
    manager.pool_classes_by_scheme = pool_classes
