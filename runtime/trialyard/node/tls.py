"""How a node comes by its certificate, and how the head's token comes to name its authority."""

import socket
from pathlib import Path

from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.node.home import Home
from trialyard.node.settings import NodeSettings
from trialyard.private_files import TlsFiles, write_private
from trialyard.rpc.client import Client
from trialyard.rpc.tokens import Token, tls_prefix


def head_token(node: NodeSettings, home: Home, earlier: Token) -> Token:
    """Without a flag the head goes on as it last started, so that a forgotten flag never turns TLS off."""
    if not (node.brought_certificate or (earlier.prefix if node.tls is None else node.tls)):
        return Token("", earlier.secret)
    from trialyard import certificates

    if node.brought_certificate:
        certificates.check_brought(*node.brought_certificate, node.ip)
        prefix = tls_prefix(node.ip, Path(node.brought_certificate[2]).read_text(errors="replace"))
    elif node.tls is None and earlier.head_name != certificates.HEAD_NAME:
        raise InvalidRequestError(
            "This head last ran with a certificate that you brought. Give --tls-cert, --tls-key and --tls-ca "
            "again; or --tls, for an authority of its own; or --no-tls."
        )
    else:
        prefix = tls_prefix(certificates.HEAD_NAME, certificates.Authority(home.authority).file.read_text())
    if len(prefix) + len(earlier.secret) > limits.TOKEN_LENGTH:
        raise InvalidRequestError(
            "Tokens carry the authority, and --tls-ca is too long for that. Leave only the cluster's root "
            "certificate in it, and put intermediate ones after the node's own in --tls-cert."
        )
    return Token(prefix, earlier.secret)


def install_certificate(node: NodeSettings, home: Home, token: Token, head: Client | None) -> str:
    """Returns the folder that then holds the node's files. `head` is None on the head itself."""
    from trialyard import certificates

    if node.brought_certificate:
        certificates.check_brought(*node.brought_certificate, node.ip)
        # Windows tools may put a byte order mark first, which OpenSSL skips and gRPC's library does not.
        texts = (Path(each).read_text("utf-8-sig", "replace") for each in node.brought_certificate)
        certificate, key, authority = (each.encode() for each in texts)
        if tls_prefix(token.head_name, authority.decode()) != token.prefix:
            raise InvalidRequestError(f"--tls-ca must be the same as the head's, and {node.tls_ca} is not.")
    else:
        (key, public), authority = certificates.new_node_key(), token.authority.encode()
        if head:
            certificate = head.issue_certificate(node.name, node.ip, public)
        else:
            hosts = [certificates.HEAD_NAME, node.ip, node.dashboard_host, socket.gethostname()]
            certificate = certificates.Authority(home.authority).issue(public, node.name, hosts)
    folder = home.secrets_folder(node.name)
    for path, data in zip(TlsFiles.inside(folder), (certificate, key, authority), strict=True):
        write_private(path, data)
    return str(folder)
