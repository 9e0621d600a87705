"""Recognise and check the URLs that name inputs and outputs."""

import re

from gpushard.base.errors import UsageError

_SCHEME = re.compile(r"[A-Za-z][\w+.:-]*://")
#: A user and password, as in ftp://user:password@host. Azure's container@account has no colon.
_PASSWORD = re.compile(r"(?<=://)[^/@\s]*:[^@\s]*@(?:[^/@\s]*@)*")
#: The token of https://token@host.
_WEB_USER = re.compile(r"(?:(?<=http://)|(?<=https://))[^/@\s]+@")
#: A query such as ?X-Amz-Signature=..., which often is a credential. A lone ? is a wildcard.
_QUERY = re.compile(r"\?[\w.-]+=[^\s\"']*")
#: fsspec's other names for a scheme. With two names, an output could replace an input unnoticed.
_USUAL_SCHEMES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "local": "file"}


def is_url(name: str) -> bool:
    """Return whether a name begins with a scheme, such as s3://."""
    return _SCHEME.match(name) is not None


def scheme_of(url: str) -> str:
    """Return the "s3" of s3://bucket/key."""
    return url.partition("://")[0]


def storage_urls_in(text: str) -> list[str]:
    """Return the URLs of objects that a text mentions. A web address is more often a service's."""
    return re.findall(r"\b(?:s3a?|gcs|gs|abfs|az|file)://[^\s\"',]+", without_credentials(text))


def as_path(name: str) -> str:
    """Return the path that a file:// URL stands for. Return any other name as it is."""
    scheme, separator, path = name.partition("://")
    return path if separator and scheme == "file" else name


def without_credentials(text: str) -> str:
    """Return a text in which no URL has a password, a token or a query."""
    text = _WEB_USER.sub("***@", _PASSWORD.sub("***@", text))
    return re.sub(r"://[^\s\"']*", lambda url: _QUERY.sub("?***", url[0]), text)


def check(role: str, url: str) -> str:
    """Return a URL with the usual name of its scheme, or raise if it must not be saved in a job.

    `role` names the flag.
    """
    shown = without_credentials(url)
    if shown != url:
        raise UsageError(
            f"{role} {shown} has a password or a query, which would be saved in the job. Give the "
            "plain URL, and put any credentials where the storage's library looks for them."
        )
    if "::" in scheme_of(url):
        raise UsageError(f"{role} {url} is a chain of URLs. Give the URL of the data themselves.")
    if not url.partition("://")[2].strip("/"):
        raise UsageError(f"{role} {url} names no bucket or host.")
    scheme, _, rest = url.partition("://")
    return f"{_USUAL_SCHEMES.get(scheme, scheme)}://{rest}"


def is_within(url: str, folder: str) -> bool:
    """Return whether a URL is `folder`, or lies below `folder`."""
    return f"{url.rstrip('/')}/".startswith(f"{folder.rstrip('/')}/")
