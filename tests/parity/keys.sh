# The user's certificate and key, against the real API server.
# shellcheck disable=SC2016 # Each case is text, which is expanded when it runs.
for kind in prime256v1 secp384r1 secp521r1 ed25519 rsa:2048 rsa:2100 rsa:4096; do
  both_connect "a key of $kind" "as_client $kind"
done
both_connect 'PKCS#1' 'as_client rsa:2048; openssl rsa -traditional -in user.key -out user.key 2>/dev/null'
both_connect 'PKCS#8 on P-521' 'as_client secp521r1; openssl pkey -in user.key -out user.key'
both_connect 'RSA with the exponent 3' 'openssl genrsa -3 -out user.key 2048 2>/dev/null; key() { :; }; as_client given'
both_connect 'a key without its public half' 'as_client prime256v1; openssl ec -no_public -in user.key -out user.key 2>/dev/null'
both_connect 'a key with a compressed point' 'as_client prime256v1; openssl ec -conv_form compressed -in user.key -out user.key 2>/dev/null'
both_connect 'a mislabelled key' 'as_client rsa:2048; sed -i "s/ PRIVATE/ RSA PRIVATE/" user.key'
both_connect 'a certificate of version 1' 'as_client prime256v1; issue user "$PKI/ca" ""
  afterwards="openssl x509 -text -in user.crt | grep -q \"Version: 1\""'
both_connect 'key and certificate in one file' 'as_client prime256v1; cat user.crt >>user.key; cp user.key user.crt'
both_connect 'a chain' 'as_client prime256v1; issue middle "$PKI/ca" "$AUTHORITY"; issue user middle ""; cat middle.crt >>user.crt'
both_connect 'Latin-1 text between the blocks' 'as_client prime256v1; sed -i "1i friendlyName: J\xfcrgen" user.crt user.key'
both_connect 'CRLF and trailing blanks' 'as_client prime256v1; sed -i "s/$/ \r/" user.crt user.key'
both_connect 'a broken block before the authority' '{ sed "2s/^./!/" "$PKI/admin.crt"; cat "$PKI/ca.crt"; } >bundle
  config "cluster.\"certificate-authority\" = \"bundle\""'
both_fail 'an encrypted key' 'key is encrypted' 'as_client prime256v1; openssl pkey -aes128 -passout pass:word -in user.key -out locked; mv locked user.key'
both_fail 'the key of another certificate' 'does not belong' 'as_client prime256v1; issue user "$PKI/ca" ""; key user prime256v1'
both_fail 'a key on P-224' 'none of.*P-256' 'as_client secp224r1'
only_kubectl 'a 1024-bit key' '1024-bit RSA key' 'as_client rsa:1024'
