#!/usr/bin/env bash
# Installs Kubernetes' servers and etcd in .kubernetes. The tests start them on loopback.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ ! -x .kubernetes/bin/kube-apiserver ]; then
  micromamba create --yes --quiet --prefix "$PWD/.kubernetes" --channel conda-forge \
    kubernetes-server=1.34.3 etcd=3.4.16
fi
