import datetime
import socket
import ssl
import threading
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from support.manager import LiveManager
from trialyard import certificates
from trialyard.model.errors import InvalidRequestError
from trialyard.node import starting
from trialyard.node.home import Home
from trialyard.node.settings import NodeSettings
from trialyard.node.tls import head_token, install_certificate
from trialyard.private_files import TlsFiles
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client
from trialyard.rpc.tokens import Token, parse_token

SECRET = Token("", "the-secret-of-this-test")


def start(folder, **flags):
    """As a head does. Returns its token, and its files."""
    home, node = Home(folder), NodeSettings(**flags)
    token = head_token(node, home, SECRET)
    return token, TlsFiles.inside(install_certificate(node, home, token, None))


def brought(folder, hosts=("127.0.0.1",), authority="ca"):
    signer, key = certificates.Authority(folder / authority), certificates.new_node_key()
    (folder / "own.key").write_bytes(key.private)
    (folder / "own.crt").write_bytes(signer.issue(key.public, "own", hosts))
    return {
        "tls_cert": str(folder / "own.crt"),
        "tls_key": str(folder / "own.key"),
        "tls_ca": str(signer.file),
    }


@pytest.mark.parametrize("source", ["own", "brought", "saved on Windows"])
def test_the_manager_and_the_dashboard_answer_to_tokens_at_any_address(tmp_path, source):
    flags = {"tls": True} if source == "own" else brought(tmp_path)
    for path in map(Path, flags.values()) if source == "saved on Windows" else ():
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    token, files = start(tmp_path / "home", **flags)
    with LiveManager(tmp_path, token=str(token), tls=files) as live:
        users_token = live.client.add_user("ada")
        with Client(live.address.replace("127.0.0.1", "localhost"), users_token) as ada:
            link = ada.cluster().dashboard_url
        with Client(live.address, token.secret) as plain, pytest.raises(UnreachableError, match="`tls~`"):
            plain.cluster()

        context = ssl.create_default_context(cafile=files.authority)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        with socket.create_connection(("127.0.0.1", int(live.root.split(":")[2][:-1]))):  # It stays silent.
            for url in (link, f"{live.root}?token={users_token}"):
                with urllib.request.build_opener(*handlers).open(url, timeout=60) as answer:
                    assert "; Secure" in answer.headers["Set-Cookie"]
    assert {each.stat().st_mode & 0o77 for each in (tmp_path / "home").rglob("*.key")} == {0}


@pytest.mark.parametrize("impostor", ["another head", "a node of this cluster", "no TLS"])
def test_a_client_sends_nothing_to_a_server_that_it_does_not_recognise(tmp_path, impostor):
    token, _ = start(tmp_path / "home", tls=True)
    context, heard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.set_alpn_protocols(["h2"])
    if impostor == "another head":
        context.load_cert_chain(*start(tmp_path / "other", tls=True)[1][:2])
    else:
        context.load_cert_chain(*list(brought(tmp_path, authority="home/tls").values())[:2])

    def listen(server):
        with server.accept()[0] as plain, suppress(OSError):
            connection = plain if impostor == "no TLS" else context.wrap_socket(plain, server_side=True)
            with connection:
                heard.append(connection.recv(2**16))
                connection.sendall(b"not TLS" * 9)
                heard.append(connection.recv(2**16))

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=listen, args=[server])).start()
        with Client(f"127.0.0.1:{server.getsockname()[1]}", str(token)) as client:
            with pytest.raises(UnreachableError, match="the token was not sent"):
                client.cluster()
            thread.join(60)
    assert not any(b"HTTP/2" in each or token.secret.encode() in each for each in heard)


def test_a_token_that_is_cut_short_never_gives_away_its_secret_or_passes_for_one_without_tls(tmp_path):
    token, _ = start(tmp_path, tls=True)
    for length in range(len("tls~"), len(token.prefix) + 1):
        with pytest.raises(InvalidRequestError, match="cut short"):
            parse_token(str(token)[:length])
    with pytest.raises(InvalidRequestError, match="damaged"):
        Client("127.0.0.1:1", str(token)[:40] + str(token)[90:])


def test_a_head_keeps_tls_and_its_authority_until_it_is_told_otherwise(tmp_path, monkeypatch):
    home = Home(tmp_path)
    first = head_token(NodeSettings(tls=True), home, SECRET)
    assert (
        head_token(NodeSettings(), home, first) == head_token(NodeSettings(tls=True), home, SECRET) == first
    )
    assert (
        head_token(NodeSettings(tls=False), home, first) == head_token(NodeSettings(), home, SECRET) == SECRET
    )
    with pytest.raises(InvalidRequestError, match="Give --tls-cert"):
        head_token(NodeSettings(), home, head_token(NodeSettings(**brought(tmp_path)), home, first))

    home.keep_token(str(first))
    monkeypatch.setenv("TRIALYARD_TOKEN", SECRET.secret)
    assert home.token() == str(first)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("address", "IP address mismatch"),
        ("authority", "unable to get local issuer"),
        ("key", "KEY_VALUES_MISMATCH"),
        ("expired", "has expired"),
        ("no PEM", "must be in PEM"),
        ("half given", "go together"),
    ],
)
def test_a_certificate_that_ray_would_hang_on_is_refused_with_the_cause(tmp_path, monkeypatch, fault, words):
    other = certificates.Authority(tmp_path / "other")
    certificates.Authority(tmp_path / "ca")
    if fault == "expired":
        monkeypatch.setattr(certificates, "_LIFETIME", -datetime.timedelta(hours=1))
    flags = brought(tmp_path) | {
        "address": {"ip": "198.51.100.1"},
        "authority": {"tls_ca": str(other.file)},
        "key": {"tls_key": str(tmp_path / "other" / "ca.key")},
        "no PEM": {"tls_cert": __file__},
        "half given": {"tls_key": None},
    }.get(fault, {})
    with pytest.raises(InvalidRequestError, match=words):
        start(tmp_path / "home", **flags)


def test_neither_a_new_secret_nor_a_deleted_token_turns_tls_off(tmp_path, monkeypatch):
    class Started:
        def __init__(self, node, home, token, tied):
            self.ready = lambda: home.keep_token(token)

    monkeypatch.setattr(starting, "StartingNode", Started)
    starting.start_node(NodeSettings(tls=True), home := Home(tmp_path), tied=False)
    prefix = parse_token(home.token()).prefix
    monkeypatch.setenv("TRIALYARD_TOKEN", "a-new-secret")
    starting.start_node(NodeSettings(), home, tied=False)
    assert prefix and home.token() == f"{prefix}a-new-secret"
    home.token_file.unlink()
    with pytest.raises(InvalidRequestError, match="Give --tls or --no-tls"):
        starting.start_node(NodeSettings(), home, tied=False)


def test_a_node_must_bring_the_same_authority_as_its_head_however_the_file_was_saved(tmp_path):
    token, _ = start(tmp_path / "head", **(flags := brought(tmp_path)))
    resaved = tmp_path / "resaved.pem"
    resaved.write_bytes(
        b"subject=lab\r\n" + (tmp_path / "ca" / "ca.crt").read_bytes().replace(b"\n", b"\r\n")
    )
    install_certificate(NodeSettings(**flags | {"tls_ca": str(resaved)}), Home(tmp_path), token, None)
    with pytest.raises(InvalidRequestError, match="the same as the head's"):
        install_certificate(NodeSettings(**brought(tmp_path, authority="other")), Home(tmp_path), token, None)
