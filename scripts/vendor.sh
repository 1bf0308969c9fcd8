#!/bin/sh
# Renews the page's libraries from npm, unmodified and with their licences. Change a version, run
# this, and then run tests/web. The UMD builds need no import map, which would be an inline script.
set -eu
PREACT=10.29.8
HTM=3.1.1

target=$(cd "$(dirname "$0")/.." && pwd)/src/forkpoint/web/static/vendor
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
npm pack --silent "preact@$PREACT" "htm@$HTM"
mkdir -p "$target"
take() { tar -xzOf "$1.tgz" "package/$2" >"$target/$3"; }
take "preact-$PREACT" dist/preact.umd.js preact.umd.js
take "preact-$PREACT" hooks/dist/hooks.umd.js hooks.umd.js
take "preact-$PREACT" LICENSE preact.LICENSE
take "htm-$HTM" dist/htm.module.js htm.module.js
take "htm-$HTM" LICENSE htm.LICENSE
