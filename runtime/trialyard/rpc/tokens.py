"""What a token holds.

Without TLS a token is just its secret. With TLS it is `tls~NAME~AUTHORITY~SECRET`, so that a client can
recognise the head before it sends the secret: the head's certificate must be for NAME, and be signed by
AUTHORITY, which is one or more certificates in base64. The secret comes last so that a token which was cut
short can never be taken for one without TLS, and be sent in the clear.
"""

import base64
import re
import secrets
import ssl
from typing import NamedTuple

from trialyard.model.errors import InvalidRequestError

_TLS = "tls~"
_WITH_TLS = re.compile(rf"({_TLS}[\w.-]+~[\w.-]+~)(.+)")
_OF_A_JOB = re.compile(r"job-(\d{1,18})\.[0-9a-f]{64}")
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


class Token(NamedTuple):
    prefix: str
    """All that comes before the secret. It is public, the same in all of a cluster's tokens, and empty
    without TLS."""
    secret: str

    def __str__(self) -> str:
        return self.prefix + self.secret

    @property
    def head_name(self) -> str:
        return self.prefix.split("~")[1]

    @property
    def authority(self) -> str:
        """In PEM."""
        encoded = self.prefix.split("~")[2].split(".")
        try:
            pem = "".join(ssl.DER_cert_to_PEM_cert(base64.urlsafe_b64decode(f"{each}==")) for each in encoded)
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
        except (ValueError, ssl.SSLError):
            raise _damaged() from None
        return pem


def job_number_in(secret: str) -> int | None:
    """The job's number, if the head made this secret for a job's own processes."""
    return int(match[1]) if (match := _OF_A_JOB.fullmatch(secret)) else None


def parse_token(text: str) -> Token:
    if not text.startswith(_TLS):
        return Token("", text)
    if not (match := _WITH_TLS.fullmatch(text)):
        raise _damaged()
    return Token(match[1], match[2])


def tls_prefix(head_name: str, authority: str) -> str:
    """`authority` is in PEM."""
    encoded = (base64.urlsafe_b64encode(ssl.PEM_cert_to_DER_cert(each)) for each in _PEM.findall(authority))
    return f"{_TLS}{head_name}~{b'.'.join(encoded).decode().replace('=', '')}~"


def new_secret() -> str:
    return secrets.token_hex(32)


def _damaged() -> InvalidRequestError:
    return InvalidRequestError(
        "The token is damaged or cut short, so it was not sent. Copy all of it, as one line."
    )
