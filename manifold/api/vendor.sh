#!/usr/bin/env bash
# Refill each page's static/vendor from npm with the libraries' own builds and licences, unchanged.
# To update one, change its version here, run this, and run tests/api/explorer.
set -euo pipefail
api=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

take() {
  local vendor=$api/$1/static/vendor name=$2 package=$3
  tar xzf "$(npm pack --silent "$package")"
  for file in "${@:4}"; do cp "package/$file" "$vendor/"; done
  cp package/LICENSE "$vendor/$name.LICENSE.txt"
  rm -r package
}

take explorer d3 d3@7.9.2 dist/d3.min.js
take explorer plot @observablehq/plot@0.6.19 dist/plot.umd.min.js
take explorer dagre @dagrejs/dagre@3.1.5 dist/dagre.esm.js
take explorer inter @fontsource-variable/inter@5.3.2 files/inter-latin-wght-normal.woff2
take swagger swagger-ui swagger-ui-dist@5.36.0 \
  swagger-ui-bundle.js swagger-ui-bundle.js.LICENSE.txt swagger-ui.css favicon-32x32.png NOTICE
