#!/usr/bin/env bash
# Installs Debian's Slurm and munge, as root. The tests start their own daemons.
set -euo pipefail

PATH=$PATH:/usr/sbin
if ! command -v slurmctld >/dev/null || ! command -v munged >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends slurm-wlm munge
fi
