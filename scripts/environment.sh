# Sourced by the other scripts, which set `root` to the checkout.

# environment PYTHON FOLDER EXTRAS: make a virtual environment, unless it is up to date.
environment() {
    local python=$1 folder=$2 extras=$3 wanted
    wanted="$root $extras $(cksum <"$root/pyproject.toml")"
    [ "$(cat "$folder/installed" 2>/dev/null)" = "$wanted" ] && return
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        echo "$python is not Python 3.11 or later. Set PYTHON to one that is." >&2
        return 2
    fi
    echo "Installing jaxgtd in $folder" >&2
    "$python" -m venv "$folder" &&
        "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
            --editable "$root[$extras]" >&2 &&
        echo "$wanted" >"$folder/installed"
}
