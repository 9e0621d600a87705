"""Recognise and check the URLs that name inputs and outputs."""

import re

from gpushard.base.errors import UsageError

_SCHEME = re.compile(r"[A-Za-z][\w+.:-]*://")
#: A user and password, as in ftp://user:password@host. Azure's container@account has no colon.
_PASSWORD = re.compile(r"(?<=://)[^/@\s]*:[^@\s]*@")
#: The token of https://token@host.
_WEB_USER = re.compile(r"(?:(?<=http://)|(?<=https://))[^/@\s]+@")
#: A query such as ?X-Amz-Signature=..., which often is a credential. A lone ? is a wildcard.
_QUERY = re.compile(r"\?[\w.-]+=[^\s\"']*")


def is_url(name: str) -> bool:
    """Return whether a name begins with a scheme, such as s3://."""
    return _SCHEME.match(name) is not None


def scheme_of(url: str) -> str:
    """Return the "s3" of s3://bucket/key."""
    return url.partition("://")[0]


def as_path(name: str) -> str:
    """Return the path that a file:// URL stands for. Return any other name as it is."""
    scheme, separator, path = name.partition("://")
    return path if separator and scheme in ("file", "local") else name


def without_credentials(text: str) -> str:
    """Return a text in which no URL has a password, a token or a query."""
    text = _WEB_USER.sub("***@", _PASSWORD.sub("***@", text))
    return re.sub(r"://[^\s\"']*", lambda url: _QUERY.sub("?***", url[0]), text)


def check(role: str, url: str) -> str:
    """Return `url`, or raise if it must not be saved in a job. `role` names the flag."""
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
    return url


def is_within(url: str, folder: str) -> bool:
    """Return whether a URL is `folder`, or lies below `folder`."""
    return f"{url.rstrip('/')}/".startswith(f"{folder.rstrip('/')}/")
