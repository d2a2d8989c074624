"""Makes the system's proxy settings usable by httpx, through which both the Hub's library and Gradio connect."""

import os
import re
import urllib.request

import huggingface_hub as hf

from lowmem_ui.errors import InputError

# GNOME writes socks://, and Python calls Windows' setting socks4://. Nearly every such proxy speaks SOCKS 5 as well.
_OTHER_SOCKS = re.compile(r"(?i)^socks(4a?)?://")
_SCHEMES = ("http", "https", "all")


class UnusableNetworkSettings(InputError):
    pass


def in_use() -> bool:
    return any(scheme in _SCHEMES for scheme in urllib.request.getproxies())


def prepare() -> None:
    """Call this before Gradio is imported or the Hub is asked. Settings that cannot work are refused in a sentence."""
    proxies = urllib.request.getproxies()
    if any(_OTHER_SOCKS.match(proxies.get(scheme, "")) for scheme in _SCHEMES):
        for scheme, url in proxies.items():  # All of them, since any one in the environment hides the system's own.
            os.environ[f"{scheme}_proxy"] = _OTHER_SOCKS.sub("socks5://", url)
    try:
        hf.get_session()
    except Exception as error:  # A bad address, a missing certificate file and a missing library each have their own.
        reason = type(error).__name__  # Its message may quote a part of the proxy's password.
        raise UnusableNetworkSettings(
            f"This machine's network settings cannot be used ({reason}): correct or unset ALL_PROXY, HTTPS_PROXY, "
            "HTTP_PROXY, NO_PROXY or SSL_CERT_FILE, where a proxy begins with http://, https:// or socks5://."
        ) from None
