#!/bin/sh
# Puts a release's wheel and binary for one of Rust's targets in dist/: build.sh TARGET
set -eu

cd "$(dirname "$0")/.."
target=$1
tools=$PWD/target/release-tools
"${PYTHON:-python3}" -m venv "$tools"
PATH=$tools/bin:$PATH

case $target in
*-linux-gnu)
    # Zig links against an old glibc, so that both run on old systems. A static binary could load no module.
    pip install -q "maturin[zig]>=1.9,<2" cargo-zigbuild
    maturin build --release --locked --target "$target" --out dist --zig --compatibility manylinux_2_28
    cargo-zigbuild zigbuild --release --locked -p redpoll --target "$target.2.28"
    ;;
*)
    pip install -q "maturin>=1.9,<2"
    maturin build --release --locked --target "$target" --out dist
    cargo build --release --locked -p redpoll --target "$target"
    ;;
esac
cp LICENSE "target/$target/release/"
tar -czf "dist/redpoll-$target.tar.gz" -C "target/$target/release" redpoll LICENSE
