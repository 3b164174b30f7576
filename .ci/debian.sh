# Sourced by the scripts in install/.

debian_packages() {
  dpkg -s "$@" >/dev/null 2>&1 ||
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# suite_apt SUITE FOLDER APT-ARGUMENT...: run apt-get on another Debian suite of this host's mirror.
# Its lists and downloads go to FOLDER, so the host's own packages are not touched.
suite_apt() {
  local suite=$1 work=$2 mirror apt
  shift 2
  chmod 755 "$work"
  mkdir -p "$work/lists/partial" "$work/cache"
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Created-By: Packages' | grep -v security | sed -n 1p)
  echo "deb $mirror $suite main" >"$work/sources.list"
  apt=(apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=-
    -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" -o APT::Sandbox::User=root)
  "${apt[@]}" update
  (cd "$work" && "${apt[@]}" "$@")
}
