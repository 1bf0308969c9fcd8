#!/bin/sh
# Install Chromium where that needs no password. This never fails: the tests report what is missing.
set -u
. "$(dirname "$0")/apt.sh"

for program in "${CHROMIUM:-chromium}" chromium-browser google-chrome; do
    command -v "$program" >/dev/null && exit 0
done

try_install chromium fonts-liberation && exit 0
cat >&2 <<END
Not installed: chromium. The tests of the web page will be skipped (with CI set, they fail).
  Debian:    sudo apt-get install chromium
  Elsewhere: install Chromium or Chrome, and set CHROMIUM to its program
END
