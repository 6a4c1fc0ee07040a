#!/bin/sh
# Installs a release of argotether, after checking its SHA-256.
# A shell reads up to the closing brace before it runs any of this, so a download that is cut short does nothing.
{
set -eu

usage() {
  cat <<'TEXT'
Usage: install.sh REPOSITORY [--version VERSION] [--dir FOLDER]

  REPOSITORY  The address of the repository's web page, in the form https://HOST/OWNER/REPO
  --version   A release such as 1.2.3 [default: latest]
  --dir       Where to put argotether [default: ~/.local/bin]
TEXT
}

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

misuse() {
  printf 'error: %s\n\n' "$1" >&2
  usage >&2
  exit 2
}

has() { command -v "$1" >/dev/null 2>&1; }

matches() { printf '%s\n' "$1" | grep -Eq "$2"; }

is_version() {
  case $1 in *[!0-9A-Za-z.+-]*) return 1 ;; esac
  matches "$1" '^[0-9]+\.[0-9]+\.[0-9]+([-+].+)?$'
}

is_loopback_http() { matches "$1" '^http://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?(/|$)'; }

read_arguments() {
  repository='' version=latest folder=''
  while [ $# -gt 0 ]; do
    case $1 in
      -h | --help) usage; exit ;;
      --version=?*) version=${1#*=} ;;
      --dir=?*) folder=${1#*=} ;;
      --version | --dir)
        [ -n "${2:-}" ] || misuse "$1 needs a value"
        if [ "$1" = --dir ]; then folder=$2; else version=$2; fi
        shift
        ;;
      -*) misuse "$1 is not an option, or lacks its value" ;;
      *)
        [ -z "$repository" ] || misuse "$1 is one argument too many"
        repository=$1
        ;;
    esac
    shift
  done
  [ -n "$repository" ] || misuse "the repository's address is missing; in a pipe, give it as: sh -s -- REPOSITORY"
  repository=${repository%/}
  repository=${repository%.git}
  case $repository in
    https://?*) ;;
    http://*) is_loopback_http "$repository" || misuse "$repository is plain http, which can be altered on the way; use https" ;;
    *) misuse "$repository is not a web address; give the whole of it, from https://" ;;
  esac
  [ "$version" = latest ] || is_version "${version#v}" || misuse "$version is not a version; give one such as 1.2.3, or latest"
  version=${version#v}
  if [ -z "$folder" ]; then
    [ -n "${HOME:-}" ] || misuse "HOME is not set; name a folder with --dir"
    folder=$HOME/.local/bin
  fi
}

choose_asset() {
  system="$(uname -s) $(uname -m)"
  program=argotether
  case $system in
    'Linux x86_64') target=x86_64-unknown-linux-musl ;;
    'Linux aarch64' | 'Linux arm64') target=aarch64-unknown-linux-musl ;;
    'Darwin x86_64') target=x86_64-apple-darwin ;;
    'Darwin arm64') target=aarch64-apple-darwin ;;
    MINGW*' x86_64' | MSYS*' x86_64' | CYGWIN*' x86_64') target=x86_64-pc-windows-msvc program=argotether.exe ;;
    *) fail "no release is built for $system; build from source with: cargo install --locked --git $repository argotether" ;;
  esac
  asset=argotether-$target.tar.gz
}

find_tools() {
  for tool in curl tar gzip; do
    has "$tool" || fail "$tool is not on PATH; install it, and run this again"
  done
  has sha256sum || has shasum || fail "the download cannot be verified without sha256sum or shasum; install either"
}

# The staging folder is beside the program, since only a rename within one file system is atomic, and /tmp may be noexec.
prepare_folder() {
  case $folder in /* | [A-Za-z]:*) ;; *) folder=$PWD/$folder ;; esac
  unwritable="cannot write to $folder; name another folder with --dir, or run this as its owner"
  mkdir -p "$folder" || fail "$unwritable"
  folder=$(cd "$folder" && pwd) || fail "$unwritable"
  [ ! -d "$folder/$program" ] || fail "$folder/$program is a folder; move it away, or name another folder with --dir"
  staging=$(mktemp -d "$folder/.argotether.XXXXXX") || fail "$unwritable"
  trap 'rm -rf "$staging"' EXIT
  trap 'exit 1' HUP INT TERM
}

# Saves address $1 as file $2, or fails with $3 if there is no such address. It leaves the last address in $url.
# Redirects are followed here, because curl cannot be told to allow plain http for some hosts only.
download() {
  url=$1
  for _ in 1 2 3 4 5 6 7 8 9 10; do
    case $url in
      https://*) direct='' ;;
      *)
        { is_loopback_http "$1" && is_loopback_http "$url"; } ||
          fail "$1 redirects to $url, which is not https; check the address and your proxy"
        direct='--noproxy localhost,127.0.0.1,::1'
        ;;
    esac
    # shellcheck disable=SC2086 # $direct is either two words or none.
    answer=$(curl --silent --show-error --globoff --no-location --no-fail $direct --retry 2 --connect-timeout 20 \
      --speed-limit 1 --speed-time 60 --output "$2" --write-out '%{http_code} %{redirect_url}' "$url") ||
      fail "could not download $1; check the address, your network and your proxy, and try again"
    case $answer in
      200\ *) return ;;
      30?\ ?*) url=${answer#* } ;;
      404\ *) fail "$3" ;;
      *) fail "$1 answered with HTTP ${answer%% *}; check that a browser can open it, and try again" ;;
    esac
  done
  fail "$1 redirects without end; check the address and your proxy"
}

# Asking once keeps the checksums and the archive from coming from two releases, and tells which version to expect.
resolve_latest() {
  none="$repository has no latest release; check the address and that the repository is public, or give --version"
  download "$repository/releases/latest" "$staging/latest" "$none"
  version=${url##*/releases/tag/v}
  is_version "$version" || fail "$none"
}

download_and_verify() {
  release=$repository/releases/download/v$version
  download "$release/SHA256SUMS" "$staging/SHA256SUMS" \
    "$release/SHA256SUMS was not found; check the version at $repository/releases, and that the repository is public"
  expected=$(tr -d '\r' <"$staging/SHA256SUMS" | awk -v asset="$asset" '
    { sub(/^\*/, "", $2); sub(/^\.\//, "", $2) }
    $2 == asset { print tolower($1); exit }')
  [ -n "$expected" ] ||
    fail "SHA256SUMS of $version has no entry for $asset, so it cannot be verified; choose another release with --version"
  download "$release/$asset" "$staging/archive" "$release/$asset was not found; choose another release with --version"
  if has sha256sum; then actual=$(sha256sum <"$staging/archive"); else actual=$(shasum -a 256 <"$staging/archive"); fi
  actual=${actual%% *}
  [ "$actual" = "$expected" ] ||
    fail "$asset has SHA-256 $actual, but SHA256SUMS says $expected; try again, and report it at $repository if it stays so"
}

unpack_and_try() {
  new=$staging/$program
  # Written through standard output, the file belongs to the user and cannot be a link, whatever the archive says.
  tar -xzOf - "$program" <"$staging/archive" >"$new" ||
    fail "could not unpack $program from $asset; check the free space in $folder, or choose another release with --version"
  chmod 755 "$new"
  said=$("$new" --version </dev/null) ||
    fail "the $program in $asset does not run here; check that $folder allows programs to run, or build from source"
  [ "$said" = "argotether $version" ] ||
    fail "release $version holds a program that calls itself '$said'; choose another release with --version"
}

put_in_place() {
  kept="could not replace $folder/$program; check its permissions, or name another folder with --dir"
  if [ "$program" = argotether ] || [ ! -e "$folder/$program" ]; then
    mv -f "$new" "$folder/$program" || fail "$kept"
    return
  fi
  # Windows lets a running program be renamed, but not replaced or removed. The next upgrade removes what is left.
  rm -f "$folder/$program".old-* 2>/dev/null || true
  old=$folder/$program.old-${staging##*.}
  trap '' HUP INT TERM
  mv "$folder/$program" "$old" || fail "$kept"
  if ! mv "$new" "$folder/$program"; then
    mv "$old" "$folder/$program" || fail "could not put $folder/$program back; rename $old to that"
    fail "$kept"
  fi
  rm -f "$old" 2>/dev/null || true
}

report() {
  printf 'Installed argotether %s as %s\n' "$version" "$folder/$program"
  [ -z "$is_upgrade" ] || echo 'A daemon that is running keeps the old version until you restart it.'
  case :$PATH: in
    *:"$folder":* | *:"$folder"/:*)
      first=$(command -v "$program") || first=$folder/$program
      cmp -s "$first" "$folder/$program" ||
        printf 'warning: %s comes first on PATH; remove it, or put %s before it\n' "$first" "$folder" >&2
      ;;
    *) printf "warning: %s is not on PATH; add this to your shell's profile: export PATH=\"%s:\$PATH\"\n" "$folder" "$folder" >&2 ;;
  esac
}

read_arguments "$@"
choose_asset
find_tools
prepare_folder
[ "$version" != latest ] || resolve_latest
download_and_verify
unpack_and_try
is_upgrade=''
[ ! -e "$folder/$program" ] || is_upgrade=yes
put_in_place
report
}
