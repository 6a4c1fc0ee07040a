# What a credential plugin is given, and what it may print.
# shellcheck disable=SC2016 # Each case is text, which is expanded when it runs.
expiring() { with_plugin "{\$HEAD, \"status\": {\"token\": \"\$TOKEN\", \"expirationTimestamp\": $1}}" "${2:-}"; }
for time in null '"2999-01-01T00:00:00.123456789+05:30"' '"0001-01-01T00:00:00Z"' '"9999-12-31T23:59:59Z"' '"2001-01-01T00:00:00Z"'; do
  both_connect "an expiry of $time" "expiring '$time'"
done
both_connect 'YAML' 'with_plugin "apiVersion: client.authentication.k8s.io/v1beta1
kind: ExecCredential
status:
  expirationTimestamp: 2999-01-01T00:00:00Z
  token: $TOKEN"'
both_connect 'no kind' 'with_plugin "{\"apiVersion\": \"client.authentication.k8s.io/v1beta1\", \"status\": {\"token\": \"$TOKEN\"}}"'
both_connect 'a byte-order mark' 'with_plugin "$(printf "\xef\xbb\xbf"){\$HEAD, \"status\": {\"token\": \"$TOKEN\"}}"'
both_connect 'empty and null fields' 'with_plugin "{\$HEAD, \"spec\": null, \"status\": {\"token\": \"$TOKEN\", \"clientKeyData\": \"\", \"clientCertificateData\": null}}"'
both_connect 'a field twice' 'with_plugin "{\$HEAD, \"status\": {\"token\": \"old\", \"token\": \"$TOKEN\"}}"'
both_connect 'a certificate' 'as_client secp521r1
  with_plugin "{\$HEAD, \"status\": {\"clientCertificateData\": \$(jq -Rs . user.crt), \"clientKeyData\": \$(jq -Rs . user.key)}}"'
both_connect 'a program on our PATH, and another PATH in env' 'expiring null "user.exec += {command: \"plugin\", env: [{name: \"PATH\", value: \"/usr/bin:/bin\"}]}"
  PATH=$PWD:$PATH'
both_connect 'a token outranks the plugin' 'with_plugin nonsense "user.token = env.TOKEN"'
both_connect 'arguments, variables and cluster information' 'expiring null "user.exec += {args: [\"a b\", \"\"], env: [{name: \"EMPTY\"}], provideClusterInfo: true}
    | cluster += {\"disable-compression\": true, extensions: [{name: \"client.authentication.k8s.io/exec\", extension: {audience: [1]}}]}"
  sed -i "1a echo \"\$# \$1 \${EMPTY-unset} \$(jq -cS . <<<\"\$KUBERNETES_EXEC_INFO\")\" >>given" plugin
  afterwards="((\$(wc -l <given) > 1 && \$(sort -u given | wc -l) == 1))"'
both_fail 'chatter before the output' 'not an ExecCredential' 'with_plugin "Logging in: [
{\$HEAD, \"status\": {\"token\": \"$TOKEN\"}}"'
both_fail 'a key without its certificate' 'key without its certificate' 'with_plugin "{\$HEAD, \"status\": {\"token\": \"$TOKEN\", \"clientKeyData\": \"x\"}}"'
both_fail 'an expiry that is no time' 'expirationTimestamp' 'expiring "\"soon\""'
both_fail 'a plugin that fails' 'saying: log in first' 'with_plugin ""; sed -i "1a echo log in first >&2; exit 1" plugin'
