# Sourced by the scripts in install/.

debian_packages() {
  dpkg -s "$@" >/dev/null 2>&1 ||
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}
