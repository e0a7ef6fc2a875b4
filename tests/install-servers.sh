#!/bin/sh
# Makes sure that the servers and tools that the tests use are on PATH, which includes $VIRTUAL_ENV/bin.
set -u

has() { for program; do command -v "$program" >/dev/null 2>&1 && return; done; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

install_with() {
    case $1 in
    apt-get)
        as_root apt-get update -q
        # Prometheus recommends an exporter, which would start as a service.
        alone=$([ "$2" = prometheus ] && echo --no-install-recommends)
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy $alone "$2"
        ;;
    dnf | yum | zypper) as_root "$1" install -y "$2" ;;
    apk) as_root apk add "$2" ;;
    pacman) as_root pacman -S --noconfirm "$2" ;;
    brew) brew install "$2" ;;
    micromamba | conda)
        "$1" create -qy -p "$VIRTUAL_ENV/$2" --override-channels -c conda-forge "$2" &&
            ln -sf "$VIRTUAL_ENV/$2/bin/$2" "$VIRTUAL_ENV/bin/"
        ;;
    esac
}

# Takes the programs of which any will do, and the names that package managers have for them.
need() {
    for manager in apt-get dnf yum zypper apk pacman brew micromamba conda; do
        for package in $2; do
            if ! has $1 && has $manager; then
                echo "The tests need $package: installing it with $manager."
                install_with $manager "$package"
            fi
        done
    done
    has $1 || {
        echo "error: install one of these, and put it on PATH: $1" >&2
        exit 1
    }
}

need "redis-server valkey-server" "redis-server valkey-server valkey redis"
need tinyproxy "tinyproxy-bin tinyproxy"
need microsocks microsocks
need openssl openssl
need nginx "nginx-light nginx"
need prometheus prometheus
need ip "iproute2 iproute"
need npm npm
need "chromium chromium-browser google-chrome" chromium
