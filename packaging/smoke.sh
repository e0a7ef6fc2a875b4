#!/bin/sh
# Tries what a release ships, outside the checkout: smoke.sh WHEEL BINARY
set -eu

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cp "$2" "$folder/redpoll"
"${PYTHON:-python3}" -m venv "$folder/venv"
"$folder/venv/bin/pip" install -q "$1"
cd "$folder"

./redpoll new first
venv/bin/redpoll run first/app.py --clients 4 --rounds 3 --out run
./redpoll inspect run/model.safetensors
