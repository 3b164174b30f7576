#!/usr/bin/env bash
# Slurm's daemons and clients. The tests start their own daemons, in a private network.
#
# Besides this Debian's Slurm, it unpacks that of another Debian suite, from the same mirror, into
# .tools/slurm/SUITE. `FTBUS_TEST_SLURM=SUITE pytest tests/slurm` then tests that one.
#
# usage: slurm.sh [SUITE]   The default is trixie, with Slurm 24.11. sid has the newest.
set -euo pipefail
source .ci/debian.sh
debian_packages slurmctld slurmd slurm-client iproute2 util-linux patchelf

suite=${1:-trixie}
target=$PWD/.tools/slurm/$suite
# The programs hold absolute paths, so a copy from another folder has to be made again.
[ "$(cat "$target/installed" 2>/dev/null)" = "$target" ] && exit

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# With no record of what is installed, apt fetches every library too, down to libc.
suite_apt "$suite" "$work" -o Dir::State::status=/dev/null \
  install --download-only --no-install-recommends -y slurmctld slurmd slurm-client
rm -rf "$target"
mkdir -p "$target/bin"
for package in "$work"/cache/archives/*.deb; do
  dpkg -x "$package" "$target/root"
done

libraries=$(echo "$target"/root/usr/lib/*-linux-gnu)
ln -s "$libraries/slurm-wlm" "$target/plugins"
for name in slurmctld slurmd slurmstepd sbatch scancel scontrol sinfo squeue srun; do
  cp "$(find "$target"/root/usr/{bin,sbin} -type f \( -name $name -o -name $name-wlm \))" "$target/bin/$name"
  patchelf --set-interpreter "$(echo "$libraries"/ld-linux*.so.?)" \
    --force-rpath --set-rpath "$libraries:$libraries/slurm-wlm" "$target/bin/$name"
done
"$target/bin/slurmd" -V
echo "$target" >"$target/installed"
