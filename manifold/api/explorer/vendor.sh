#!/usr/bin/env bash
# Refill static/vendor from npm with each library's own build and licence, unchanged.
# To update one, change its version here, run this, and run tests/api/explorer.
set -euo pipefail
vendor=$(cd "$(dirname "$0")" && pwd)/static/vendor
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

take() {
  local name=$1 package=$2 file=$3
  tar xzf "$(npm pack --silent "$package")"
  cp "package/$file" "$vendor/"
  cp package/LICENSE "$vendor/$name.LICENSE.txt"
  rm -r package
}

take d3 d3@7.9.2 dist/d3.min.js
take plot @observablehq/plot@0.6.19 dist/plot.umd.min.js
take dagre @dagrejs/dagre@3.1.5 dist/dagre.esm.js
take inter @fontsource-variable/inter@5.3.2 files/inter-latin-wght-normal.woff2
