"""The secret that a client must present to a policy server."""

import contextlib
import ipaddress
import os
import re
import secrets
import tempfile
from pathlib import Path

from mpsampler.ipc.system import files

VARIABLE = "MPSAMPLER_TOKEN"


def chosen_token(given: str | None) -> str | None:
    """The given token or the environment's."""
    token = given or os.environ.get(VARIABLE) or None
    return None if token is None else _checked(token, "A token")


def token_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "mpsampler", "token")


def users_token() -> str | None:
    """What a server of this user's on this machine has made, if one has."""
    try:
        return _checked(token_file().read_text("ascii", "replace").strip(), str(token_file()))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None


def make_users_token() -> str:
    """It is kept, so that clients carry on when a server restarts.

    Raises:
        ValueError: If it cannot be made, or other users can read it.
    """
    file = token_file()
    try:
        if not file.exists():
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:  # a private file
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                with contextlib.suppress(FileExistsError):  # another server was quicker
                    os.link(draft.name, file)
        text, status = file.read_text("ascii", "replace"), file.stat()
    except OSError as error:
        raise ValueError(
            f"Cannot keep the server's token in {file}: {error.strerror}. Pass token=, or set "
            f"{VARIABLE}, here and for each client."
        ) from None
    if files.is_exposed(status):
        raise ValueError(f"Other users may know the token in {file}. Delete it to get a new one.")
    return _checked(text.strip(), str(file))


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:  # a name, which may stand for anything
        return False


def _checked(token: object, name: str) -> str:
    """In a header only some characters are safe."""
    if not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
        raise ValueError(f"{name} must be a string of ASCII letters, digits and punctuation.")
    return token
