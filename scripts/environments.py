"""What the other scripts share. Like them it needs no package, and starts on a Mac's Python 3.9."""

import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = os.environ.get("PYTHON", sys.executable)
WORKERS = ("-n", "auto", "--maxprocesses", "4")


def program(folder, name):
    """Return the path of a program in a virtual environment."""
    return folder / "Scripts" / f"{name}.exe" if os.name == "nt" else folder / "bin" / name


def run(*command, **variables):
    """Run a command with these further environment variables. If it fails, so does the script."""
    if status := subprocess.call(command, env=os.environ | variables):
        sys.exit(status)


def become(*command):
    """End as this command, which then gets Ctrl-C and SIGTERM, and has time to save its work."""
    if os.name != "nt":
        os.execv(command[0], command)
    # Windows has no exec. Its console sends Ctrl-C to the command too, so this process just waits.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))


def holds(python, condition):
    """Say whether this Python starts, and a condition on `sys` is true in it."""
    command = [python, "-c", f"import sys; sys.exit(not ({condition}))"]
    try:
        return subprocess.call(command, stderr=subprocess.DEVNULL) == 0
    except OSError:
        return False


def made(folder, make, *arguments):
    """Call `make`, unless the folder was made for these arguments from today's pyproject.toml."""
    stamp = f"{ROOT} {arguments} {zlib.crc32((ROOT / 'pyproject.toml').read_bytes())}"
    file = folder / "installed"
    if not file.exists() or file.read_text("utf-8") != stamp:
        print(f"Installing in {folder}", file=sys.stderr)
        make()
        file.write_text(stamp, "utf-8")
    return folder


def with_pip(name, *arguments):
    """Return a virtual environment in the checkout, with `pip install ARGUMENTS` done in it."""

    def make():
        if not holds(PYTHON, "sys.version_info >= (3, 11)"):
            print(f"{PYTHON} is not Python 3.11 or later. Set PYTHON to one.", file=sys.stderr)
            sys.exit(2)
        run(PYTHON, "-m", "venv", ROOT / name)
        options = "--quiet", "--disable-pip-version-check", "--no-compile"
        run(program(ROOT / name, "python"), "-m", "pip", "install", *options, *arguments)

    return made(ROOT / name, make, *arguments)


def uv():
    return program(with_pip(".venv-uv", "uv"), "uv")


def install(folder, *arguments):
    run(uv(), "pip", "install", "--quiet", "--python", program(folder, "python"), *arguments)


def for_tests(name, *arguments, python=PYTHON):
    """The same by uv, which saves a minute. The script then works in the checkout, as tests do."""

    def make():
        uv()  # which first checks Python's version
        run(python, "-m", "venv", "--clear", "--without-pip", ROOT / name)
        install(ROOT / name, *arguments)

    os.chdir(ROOT)
    # Many tests start a Python, which would otherwise compile all of JAX's source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(OPENBLAS_NUM_THREADS="1", VECLIB_MAXIMUM_THREADS="1")
    return made(ROOT / name, make, *arguments)
