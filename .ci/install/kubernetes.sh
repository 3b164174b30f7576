#!/usr/bin/env bash
# A real API server, its store and its controllers. Debian has none, so they come from conda-forge.
set -euo pipefail
prefix=$PWD/.tools/kubernetes
programs=(etcd kube-apiserver kube-controller-manager kube-scheduler kubectl)
(cd "$prefix/bin" && ls "${programs[@]}") >/dev/null 2>&1 && exit

if ! command -v micromamba >/dev/null; then
    echo "The Kubernetes tests need micromamba to install their servers, and it is not on PATH." >&2
    echo "Install it, or put these programs in $prefix/bin: ${programs[*]}" >&2
    exit 1
fi
rm -rf "$prefix"
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    'kubernetes-server=1.34' 'kubernetes-client=1.34' etcd
