#!/bin/sh
# Makes sure that redis-server or valkey-server is on PATH, which includes $VIRTUAL_ENV/bin.
set -u

has() { command -v "$1" >/dev/null 2>&1; }
found() { has redis-server || has valkey-server; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

install_with() {
    case $1 in
    apt-get)
        as_root apt-get update -q
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy redis-server
        ;;
    dnf | yum | zypper) as_root "$1" install -y valkey || as_root "$1" install -y redis ;;
    apk) as_root apk add valkey || as_root apk add redis ;;
    pacman) as_root pacman -S --noconfirm valkey ;;
    brew) brew install valkey ;;
    micromamba | conda)
        "$1" create -qy -p "$VIRTUAL_ENV/valkey" --override-channels -c conda-forge valkey-server &&
            ln -sf "$VIRTUAL_ENV/valkey/bin/valkey-server" "$VIRTUAL_ENV/bin/"
        ;;
    esac
}

for manager in apt-get dnf yum zypper apk pacman brew micromamba conda; do
    if ! found && has $manager; then
        echo "The tests need a Redis server: installing one with $manager."
        install_with $manager
    fi
done
found || {
    echo "error: install redis-server (6 or later) or valkey-server, and put it on PATH" >&2
    exit 1
}
