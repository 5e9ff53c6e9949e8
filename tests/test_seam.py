"""Only ``ipc`` knows which system it is on."""

import ast
import re
from pathlib import Path

import pytest

import mpsampler
from tests import systems

PACKAGE = Path(mpsampler.__file__).parent
ONE_SYSTEMS = re.compile(
    r"(fcntl|resource|select|termios|pwd|grp|msvcrt|_winapi|winreg)(\..*)?"
    r"|mpsampler\.ipc\.system\.(posix|windows|host\.(LINUX|FORKS)).*"
    r"|sys\.platform|mmap\.(MAP|PROT)_\w+|ctypes\.(CDLL|WinDLL|windll)"
    r"|signal\.(SIG(?!INT|TERM|_)\w+|pthread_\w+|setitimer|alarm)"
    r"|os\.(name|uname|fork|kill|killpg|wait\w*|sched_\w+|[gs]et\w*[ugs]id|chown|register_at_fork)"
)


def uses_of_one_system(source):
    """The dotted names in the source that some system lacks, or that tell systems apart."""
    nodes, origins, names = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            origins |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in origins:
            names.append(f"{origins[node.value.id]}.{node.attr}")
    return sorted(filter(ONE_SYSTEMS.fullmatch, {*origins.values(), *names}))


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("def f():\n import fcntl", ["fcntl"]),
        ("from os import fork, getpid", ["os.fork"]),
        ("import signal as s; s.SIGHUP, s.SIGINT, s.SIG_IGN", ["signal.SIGHUP"]),
        ("from mpsampler.ipc.system import host; host.LINUX", ["mpsampler.ipc.system.host.LINUX"]),
    ],
)
def test_uses_are_found(source, found):
    assert uses_of_one_system(source) == found


def test_nothing_outside_ipc_depends_on_the_system():
    files = [file for file in PACKAGE.rglob("*.py") if not file.is_relative_to(PACKAGE / "ipc")]
    found = {file: uses_of_one_system(file.read_bytes()) for file in files}
    assert len(found) > 100 and {file: uses for file, uses in found.items() if uses} == {}


def test_each_test_that_a_system_skips_exists():
    sources = "".join(file.read_text("utf-8") for file in Path(__file__).parent.rglob("test_*.py"))
    listed = [name for table, _ in systems.TABLES for names in table.values() for name in names]
    assert [name for name in listed if f"def {name.partition('[')[0]}(" not in sources] == []
