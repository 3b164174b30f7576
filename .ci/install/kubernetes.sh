#!/usr/bin/env bash
# A real API server, its store and its controllers, and the last API server that has only the old
# kind of Eviction. Debian has none, so they come from conda-forge.
set -euo pipefail

# conda_programs PREFIX 'PROGRAM...' MICROMAMBA-ARGUMENT...
conda_programs() {
    local prefix=$PWD/$1 programs
    read -ra programs <<<"$2"
    shift 2
    (cd "$prefix/bin" && ls "${programs[@]}") >/dev/null 2>&1 && return
    if ! command -v micromamba >/dev/null; then
        echo "The Kubernetes tests need micromamba to install their servers, and it is not on PATH." >&2
        echo "Install it, or put these programs in $prefix/bin: ${programs[*]}" >&2
        exit 1
    fi
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

conda_programs .tools/kubernetes 'etcd kube-apiserver kube-controller-manager kube-scheduler kubectl' \
    'kubernetes-server=1.34' 'kubernetes-client=1.34' etcd
# Kept out of .tools/*/bin, where the tests look for programs by name alone.
conda_programs .tools/environments/kubernetes-1.21 kube-apiserver --no-deps 'kubernetes-server=1.21'
