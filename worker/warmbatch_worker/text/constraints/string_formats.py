"""Patterns for the values of `format` that Pydantic and Zod write."""

# llguidance has patterns of its own for these.
BUILT_IN = frozenset(["duration", "hostname", "ipv4", "ipv6", "uri"])

_HEX = "[0-9a-fA-F]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    f"|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_MINUTE})"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}{{2}}==|{letter}{{3}}=)?"


def _groups(most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


def _between(low: int, high: int) -> str:
    return f"(?:{'|'.join(map(str, range(low, high + 1)))})"


def _ipv4_networks() -> str:
    """Return a pattern for IPv4 networks, whose addresses have no bit set beyond their prefix."""
    networks = [r"0\.0\.0\.0/0"]
    for prefix in range(1, 33):
        whole, bits = divmod(prefix - 1, 8)
        last = "|".join(map(str, range(0, 256, 2 ** (7 - bits))))
        networks.append(r"\.".join([_OCTET] * whole + [f"(?:{last})"] + ["0"] * (3 - whole)) + f"/{prefix}")
    return "|".join(networks)


_IPV6 = f"(?:{_GROUP}(?::{_GROUP}){{7}}|{'|'.join(f'{_groups(n)}::{_groups(7 - n)}' for n in range(8))})"
_IPV4_INTERFACE = f"{_IPV4}/{_between(0, 32)}"
_IPV6_INTERFACE = f"{_IPV6}/{_between(0, 128)}"
_IPV4_NETWORK = _ipv4_networks()
# Those whose prefix covers every group that is written.
_IPV6_NETWORK = "|".join([f"{_IPV6}/128", *(f"{_groups(n)}::/{_between(16 * n, 127)}" for n in range(8))])
_EMAIL = r"[A-Za-z0-9_+-]+(?:['.][A-Za-z0-9_+-]+)*@(?:[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}"
# The common part of the dialects of regular expressions, with groups that hold no others.
_ATOM = r"(?:[^\]\[(){}*+?|^$\\]|\\[dDsSwW.\\()+*?-]|\[\^?(?:a-z|A-Z|0-9|[A-Za-z0-9_. ])+\])"
_REPEAT = r"(?:[*+?]|\{[0-9]{1,3},?\})?"
_REGEX = rf"(?:[|^$]|{_ATOM}{_REPEAT}|\((?:\||{_ATOM}{_REPEAT})*\){_REPEAT})*"

PATTERNS = {
    # llguidance's own allow the 29th of February in any year, the year 0 and a 60th second.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "name-email": f"[A-Za-z0-9]+(?: [A-Za-z0-9]+)* <{_EMAIL}>",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "jwt": r"[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]*",
    "regex": _REGEX,
}
# Formats that hold all the values of one that llguidance has.
NARROWER = {"idn-hostname": "hostname"} | dict.fromkeys(
    ["iri", "iri-reference", "multi-host-uri", "uri-reference", "url"], "uri"
)
