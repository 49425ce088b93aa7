"""Detection and redaction of credentials in URIs."""

import re

from pipeline.errors import InputError

# A password may contain `/`, `?` and `@`, so user:password extends to the last `@`. A bucket name has no colon, which
# distinguishes it from a key that contains `@`.
_USER_INFO = re.compile(
    r"""
    (?P<scheme> \b (?:s3|gs|gcs) :/{1,2} ) [^/:?\s]* : \S* @  # pathlib reduces `//` to `/`
    | (?P<other_scheme> :// ) (?: (?!\[) [^/:?\s]* : (?!\d+[/?]) \S* @ | (?!anonymous@) [^/?\s]+ @ )
    | (?P<option> [?&] endpoint_override= ) (?!\w+://) [^&\s]* @
    """,
    re.VERBOSE | re.IGNORECASE,
)
_QUERY = re.compile(r"(://[^?\s]*)\?(\S*)")
_SECRET_OPTION = re.compile(
    r"[\w.-]*(secret|access_?key|token|password|credential|signature)[\w.-]*=|sig=", re.IGNORECASE
)


def _remove_secret_options(match: re.Match[str]) -> str:
    options = [option for option in match[2].split("&") if not _SECRET_OPTION.match(option)]
    return f"{match[1]}?{'&'.join(options)}" if options else match[1]


def redact_credentials(text: str) -> str:
    """Return `text` without the user info and the secret query options of its URIs. `anonymous@` is kept."""
    return _QUERY.sub(_remove_secret_options, _USER_INFO.sub(r"\g<scheme>\g<other_scheme>\g<option>", text))


def check_no_credentials(uri: str) -> None:
    """Raise InputError if the authority or the query of `uri` has credentials. Its path may contain any text."""
    path, separator, query = uri.partition("?")
    options = f"s3://bucket{separator}{query}"
    user_info = _USER_INFO.search(uri)
    if (user_info and user_info.start() <= path.find("://")) or redact_credentials(options) != options:
        redacted = redact_credentials(uri)
        raise InputError(f"The URI {redacted} holds credentials. Set them in the environment (AWS_ACCESS_KEY_ID...).")
