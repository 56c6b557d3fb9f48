# Sourced by the other scripts. Creates .venv from requirements.txt, unless it is up to date.
# PYTHON selects the interpreter, and MJX_RWTQ_VENV another directory.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${MJX_RWTQ_VENV:-$root/.venv}"

# Prints the extra for this machine's NVIDIA GPUs, if any. CUDA 13 needs driver 580 and, on every card,
# compute capability 7.5. A driver that does not support the compute_cap query is too old for CUDA 13.
cuda_extra() {
    nvidia-smi -L >/dev/null 2>&1 || return 0
    { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null || true; } |
        LC_ALL=C awk -F, '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { print (old || !NR) ? "cuda12" : "cuda13" }'
}

# install EXTRA...: installs the package with these extras and the CUDA extra.
install() {
    install_only "$@" $(cuda_extra)
}

# install_only EXTRA...: installs the package with only these extras, at the pinned versions.
install_only() {
    local extras stamp_file expected_stamp
    extras="$(IFS=,; echo "${*-}")"
    stamp_file="$venv/.installed-$extras"
    expected_stamp="$root $(cat "$root/pyproject.toml" "$root/requirements.txt" | cksum)"
    [ "$(cat "$stamp_file" 2>/dev/null)" = "$expected_stamp" ] && return

    echo "Setting up $venv" >&2
    local version_check='import sys; sys.exit(sys.version_info < (3, 14))'
    if [ -x "$venv/bin/python" ] && ! "$venv/bin/python" -c "$version_check"; then
        echo "error: $venv has a Python older than 3.14; delete the directory to recreate it" >&2
        exit 1
    fi
    if [ ! -x "$venv/bin/uv" ]; then
        local python="${PYTHON:-python$(cat "$root/.python-version")}"
        "$python" -c "$version_check" ||
            { echo "error: mjx-rwtq needs Python 3.14; install it, or set PYTHON to it" >&2; exit 1; }
        "$python" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --constraint "$root/requirements.txt" uv >&2
    fi
    # JAX's two CUDA plug-ins cannot share an environment, and a machine's driver or card may have changed.
    if [[ "$extras" =~ cuda1[23] ]]; then
        local other=cuda12
        if [[ "$extras" =~ cuda12 ]]; then other=cuda13; fi
        if compgen -G "$venv/lib/*/site-packages/jax_${other}_plugin" >/dev/null; then
            "$venv/bin/uv" pip freeze --quiet --python "$venv" | grep -E '^(jax-cuda|nvidia-)' | cut -d= -f1 |
                xargs "$venv/bin/uv" pip uninstall --quiet --python "$venv" >&2
            rm -f "$venv"/.installed-*
        fi
    fi
    (cd "$root" && "$venv/bin/uv" pip install --quiet --python "$venv" --compile-bytecode \
        --constraints requirements.txt --editable ".${extras:+[$extras]}" >&2)
    # uv compiles no editable package, and with PYTHONDONTWRITEBYTECODE every process would compile it again.
    "$venv/bin/python" -m compileall -q "$root/mjx_rwtq" "$root/envs" >&2
    echo "$expected_stamp" >"$stamp_file"
}
