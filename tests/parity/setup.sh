# What a case uses to set itself up. It runs in an empty folder, which is also its home.

# Writes a working kubeconfig, changed by a jq filter in which `cluster` and `user` are its two entries.
config() { # FILTER
  jq -n 'def cluster: .clusters[0].cluster; def user: .users[0].user;
    {apiVersion: "v1", kind: "Config", "current-context": "a", contexts: [{name: "a", context: {cluster: "a", user: "a"}}],
     clusters: [{name: "a", cluster: {server: env.SERVER, "certificate-authority": (env.PKI + "/ca.crt")}}],
     users: [{name: "a", user: {token: env.TOKEN}}]} | '"$1" >kubeconfig
}

# The same as YAML, with more lines under one of its lists.
with_entry() { # LIST LINES
  local contexts='' clusters='' users='' top=''
  printf -v "$1" '%s' "$2"
  cat >kubeconfig <<END
apiVersion: v1
kind: Config
current-context: a
$top
contexts:
$contexts
- {name: a, context: {cluster: a, user: a}}
clusters:
$clusters
- {name: a, cluster: {server: "$SERVER", certificate-authority: $PKI/ca.crt}}
users:
$users
- {name: a, user: {token: $TOKEN}}
END
}

# Starts a stand-in, and exports its address under its role's name in capitals.
start() { # ROLE FLAG...
  mkfifo "$1.address"
  standin "$@" >"$1.address" 2>"$1.log" &
  read -r "${1^^}" <"$1.address"
  export "${1^^}"
}

key() { # NAME rsa:BITS|ed25519|CURVE
  case $2 in
    rsa:*) openssl genrsa -out "$1.key" "${2#rsa:}" ;;
    ed25519) openssl genpkey -algorithm ed25519 -out "$1.key" ;;
    *) openssl ecparam -name "$2" -genkey -out "$1.key" ;;
  esac 2>/dev/null
}

# NAME.crt for NAME.key, which is made if it is not there. EXTENSIONS has `;` between them, and `~` for a semicolon.
# Without any, the certificate is of version 1.
issue() { # NAME ISSUER|self EXTENSIONS [REQ-FLAG...]
  local flags=(-x509v1) extension
  [ -e "$1.key" ] || key "$1" prime256v1
  [ "$2" = self ] || flags+=(-CA "$2.crt" -CAkey "$2.key")
  for extension in ${3//;/ }; do flags+=(-addext "${extension/\~/;}"); done
  openssl req -config /dev/null -key "$1.key" -subj "/CN=$1/O=system:masters" -days 2 "${flags[@]}" "${@:4}" -out "$1.crt" 2>/dev/null
}
export LONG_AGO='-not_before 20200101000000Z -not_after 20210101000000Z'
export AUTHORITY='basicConstraints=critical,CA:TRUE' ADDRESS='subjectAltName=IP:10.244.0.1'

# The user has a client certificate with this kind of key.
as_client() { # KIND
  key user "$1"
  issue user "$PKI/ca" 'extendedKeyUsage=clientAuth'
  config 'user = {"client-certificate": "user.crt", "client-key": "user.key"}'
}

# The cluster is behind a gateway that shows server.crt, which is issued by root.crt unless it is there already.
behind_gateway() { # FILTER FLAG...
  [ -e root.crt ] || issue root self "$AUTHORITY"
  [ -e server.crt ] || issue server root "$ADDRESS"
  start gateway -cert server "${@:2}"
  config 'cluster = {server: ("https://" + env.GATEWAY), "certificate-authority": "root.crt"} | '"$1"
}

# The user has a plugin that prints this, in which $TOKEN and $HEAD are expanded.
with_plugin() { # OUTPUT [FILTER]
  export HEAD='"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential"'
  printf '#!/bin/bash\ncat <<END\n%s\nEND\n' "$1" >plugin
  chmod +x plugin
  config 'user = {exec: {apiVersion: "client.authentication.k8s.io/v1beta1", command: "./plugin"}} | '"${2:-.}"
}

# The user has an expired ID token, and a gateway takes only fresh ones. The filter applies to the provider's config.
with_oidc() { # FILTER ISSUER-FLAG...
  start issuer "${@:2}"
  behind_gateway 'user = {"auth-provider": {name: "oidc", config: ({"idp-issuer-url": ("http://" + env.ISSUER),
    "client-id": "cli", "id-token": "old.eyJleHAiOjF9.x", "refresh-token": "refresh-0"} | '"$1"')}}' -authorization 'Bearer fresh.'
}
