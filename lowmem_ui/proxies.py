"""Makes the system's proxy settings usable by httpx, through which both the Hub's library and Gradio connect."""

import os
import re
import urllib.request

import huggingface_hub as hf

from lowmem_ui.errors import InputError

# GNOME writes socks://, and Python reports Windows' setting as socks4://. Nearly every such proxy also speaks SOCKS 5.
_OTHER_SOCKS = re.compile(r"(?i)^socks(4a?)?://")
_SCHEMES = ("http", "https", "all")


class UnusableNetworkSettings(InputError):
    pass


def in_use() -> bool:
    return any(scheme in _SCHEMES for scheme in urllib.request.getproxies())


def prepare() -> None:
    """Rewrite SOCKS proxy addresses for httpx, and raise a readable error if the network settings cannot work.

    Call this before Gradio is imported or the Hub is contacted.
    """
    proxies = urllib.request.getproxies()
    if any(_OTHER_SOCKS.match(proxies.get(scheme, "")) for scheme in _SCHEMES):
        # Set them all, since any one proxy in the environment hides all the system's own.
        for scheme, url in proxies.items():
            os.environ[f"{scheme}_proxy"] = _OTHER_SOCKS.sub("socks5://", url)
    try:
        hf.get_session()
    # A bad address, a missing certificate file and a missing library each raise a different type.
    except Exception as error:
        reason = type(error).__name__  # Its message may quote a part of the proxy's password.
        raise UnusableNetworkSettings(
            f"This machine's network settings cannot be used ({reason}): correct or unset ALL_PROXY, HTTPS_PROXY, "
            "HTTP_PROXY, NO_PROXY or SSL_CERT_FILE, where a proxy begins with http://, https:// or socks5://."
        ) from None
