# The server's certificate and its TLS.
# shellcheck disable=SC2016 # Each case is text, which is expanded when it runs.
for kind in secp384r1 secp521r1 ed25519 rsa:2048; do
  both_connect "a key of $kind" "key server $kind; behind_gateway ."
  both_connect "a key of $kind in TLS 1.2" "key server $kind; behind_gateway . -tls12"
  both_connect "an authority of $kind" "key root $kind; behind_gateway ."
done
for group_number in 23 24 25 4588; do
  both_connect "only the key exchange $group_number" "behind_gateway . -curve $group_number"
done
both_connect 'P-256 with SHA-512' 'issue root self "$AUTHORITY"; issue server root "$ADDRESS" -sha512; behind_gateway .'
both_connect 'RSA-PSS' 'key root rsa:2048; issue root self "$AUTHORITY"
  issue server root "$ADDRESS" -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest; behind_gateway .'
both_connect 'an authority of version 1' 'issue root self ""; behind_gateway .'
both_connect 'an intermediate' 'issue root self "$AUTHORITY"; issue middle root "$AUTHORITY"; issue server middle "$ADDRESS"
  cat middle.crt >>server.crt; behind_gateway .'
both_connect 'a server marked as an authority' 'issue root self "$AUTHORITY"; issue server root "$ADDRESS;$AUTHORITY"; behind_gateway .'
both_connect 'a server for any use' 'issue root self "$AUTHORITY"; issue server root "$ADDRESS;extendedKeyUsage=anyExtendedKeyUsage"; behind_gateway .'
both_connect 'critical certificate policies' 'issue root self "$AUTHORITY"; issue server root "$ADDRESS;certificatePolicies=critical,1.2.3.4"; behind_gateway .'
both_connect 'a server that is its own authority' 'issue server self "$ADDRESS;$AUTHORITY"; cp server.crt root.crt; behind_gateway .'
both_connect 'version 1, unverified' 'issue server self ""; behind_gateway "cluster |= {server, \"insecure-skip-tls-verify\": true}"'
both_connect 'version 1, unverified, in TLS 1.2' 'issue server self ""; behind_gateway "cluster |= {server, \"insecure-skip-tls-verify\": true}" -tls12'
both_connect 'the roots of the system' 'behind_gateway "cluster |= {server}"; export SSL_CERT_FILE=$PWD/root.crt'
both_connect 'only HTTP/1.1' 'behind_gateway . -http1'

named() { # IN-THE-CERTIFICATE IN-THE-KUBECONFIG
  issue root self "$AUTHORITY"
  issue server root "subjectAltName=$1"
  behind_gateway "cluster.\"tls-server-name\" = \"$2\""
}
both_connect 'a name with underscores and capitals' 'named DNS:My_Cluster.test my_cluster.TEST'
both_connect 'a name with a final dot' 'named DNS:cluster.test cluster.test.'
both_connect 'a name that ends in a number' 'named DNS:node.1 node.1'
both_connect 'a label that ends in a hyphen' 'named DNS:api-.test api-.test'
both_connect 'a wildcard over one label' 'named "DNS:*.internal" api.internal'
both_connect 'an address for a name' 'named IP:fd00::1 fd00::1'
both_fail 'a wildcard over two labels' 'is for \*.internal, not for a.b.internal' 'named "DNS:*.internal" a.b.internal'
both_fail 'an address written as a name' 'not for 10.9.9.9' 'named DNS:10.9.9.9 10.9.9.9'
both_fail 'its own authority, for another name' 'is for other.test, not for 10.244.0.1' 'issue server self "subjectAltName=DNS:other.test"
  cp server.crt root.crt; behind_gateway .'
both_fail 'its own authority, expired' 'expired at' 'issue server self "$ADDRESS" $LONG_AGO; cp server.crt root.crt; behind_gateway .'
both_fail 'an expired authority' 'authority that expired at' 'issue root self "$AUTHORITY" $LONG_AGO; behind_gateway .'
both_fail 'another authority' 'not a trusted authority' 'behind_gateway .; rm root.key; issue root self "$AUTHORITY"'
both_fail 'marked as an authority, under another of the same name' 'not a trusted authority' 'issue root self "$AUTHORITY"
  issue server root "$ADDRESS;$AUTHORITY"; rm root.key; issue root self "$AUTHORITY"; behind_gateway .'
both_fail 'signed by a certificate that is no authority' 'not trusted' 'issue root self "$AUTHORITY"; issue middle root "$ADDRESS"
  issue server middle "$ADDRESS"; cat middle.crt >>server.crt; behind_gateway .'
both_fail 'outside the name constraints' 'not trusted' 'issue root self "$AUTHORITY;nameConstraints=permitted~IP:192.0.2.0/255.255.255.0"
  issue server root "$ADDRESS;$AUTHORITY"; behind_gateway .'
both_fail 'an unknown critical extension' 'critical extension 1.2.3.4' 'issue root self "$AUTHORITY"; issue server root "$ADDRESS;$AUTHORITY;1.2.3.4=critical,DER:0500"; behind_gateway .'
both_fail 'only for clients' 'lacks serverAuth' 'issue root self "$AUTHORITY"; issue server root "$ADDRESS;extendedKeyUsage=clientAuth"; behind_gateway .'
both_fail 'SHA-1' 'SHA-1' 'issue root self "$AUTHORITY"; issue server root "$ADDRESS" -sha1; behind_gateway .'
both_fail 'a port that is not TLS' 'does not answer in TLS' 'start gateway; config "cluster.server = \"https://\" + env.GATEWAY"'
both_fail 'a client certificate is required' 'client.certificate' 'behind_gateway . -client-cert -tls12'
only_kubectl 'a 1024-bit server' '1024-bit RSA key' 'key server rsa:1024; behind_gateway .'
only_kubectl 'a 1024-bit authority' 'signed with a 1024-bit RSA key' 'key root rsa:1024; behind_gateway .'
only_kubectl 'an authority on P-224' 'P-224' 'key root secp224r1; behind_gateway .'
only_kubectl 'only a CBC cipher' 'no cipher in common' 'behind_gateway . -tls12 -cipher 49161 -http1'
only_kubectl 'marked as an authority, under an intermediate' 'only directly under' 'issue root self "$AUTHORITY"
  issue middle root "$AUTHORITY"; issue server middle "$ADDRESS;$AUTHORITY"; cat middle.crt >>server.crt; behind_gateway .'
