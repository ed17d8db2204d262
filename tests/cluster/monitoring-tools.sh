#!/usr/bin/env bash
# Installs what the monitoring tests need into the folder given, unless it is there. It starts no service.
set -euo pipefail
self=$(realpath "$0")
mkdir -p "$1"
cd "$1"
if cmp -s installed "$self"; then exit; fi

# Debian's Prometheus is built without Kubernetes discovery, and conda-forge's comes without promtool.
rm -rf env
micromamba create -qy -p "$PWD/env" -c conda-forge prometheus=2.34 nodejs=22
apt-get update -qq
apt-get download prometheus
dpkg --fsys-tarfile prometheus_*.deb | tar -x -C env/bin --strip-components=3 ./usr/bin/promtool
rm prometheus_*.deb

# Grafana publishes its schema as TypeScript types.
PATH=$PWD/env/bin:$PATH npm install --prefix . --ignore-scripts --no-audit --no-fund \
  typescript@5.9.3 @grafana/schema@13.2.3 @kubernetes-models/prometheus-operator@6.0.0
cp "$self" installed
