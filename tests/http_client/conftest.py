"""Fixtures for tests that use TLS or proxies."""

import datetime
import ipaddress
import os
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.http_client.mock_sockets import UPSTREAM_HOST
from tests.support.background import HOST


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def tls_server_context(tmp_path, monkeypatch):
    """A TLS server context for UPSTREAM_HOST and HOST, whose certificate aiohttp trusts."""
    key = ec.generate_private_key(ec.SECP256R1())
    certificate_pem = build_certificate(key).public_bytes(serialization.Encoding.PEM)
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path = tmp_path / "server.pem"
    path.write_bytes(key_pem + certificate_pem)
    client_context = ssl.create_default_context(cadata=certificate_pem.decode())
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", client_context)
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(path)
    return server_context


def build_certificate(key):
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, UPSTREAM_HOST)])
    hosts = [x509.DNSName(UPSTREAM_HOST), x509.IPAddress(ipaddress.ip_address(HOST))]
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=1),
    )
    builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    return builder.sign(key, hashes.SHA256())
