# The provider `oidc`. Each refresh token works once, so kubectl connects only if argotether has saved the next.
# shellcheck disable=SC2016 # Each case is text, which is expanded when it runs.
both_connect 'a client with a secret' 'with_oidc ".\"client-secret\" = \"a+b c\"" -login "cli:a+b c"'
both_connect 'a public client' 'with_oidc . -login cli:'
both_connect 'a client that is named in the form' 'with_oidc ".\"client-secret\" = \"s\"" -login cli:s -client-in form'
both_connect 'no ID token yet' 'with_oidc "del(.\"id-token\")" -login cli:'
both_connect 'an issuer that does not rotate' 'with_oidc . -login cli: -no-rotation'
both_connect 'a slash, a redirect and a form' 'with_oidc ".\"idp-issuer-url\" += \"/\"" -login cli: -redirect -form'
both_connect 'an authority in a file' 'issue idp self "$ADDRESS"
  with_oidc ".\"idp-issuer-url\" = \"https://\" + env.ISSUER | .\"idp-certificate-authority\" = \"idp.crt\"" -login cli: -cert idp'
both_connect 'an authority inline, behind a proxy' 'issue idp self "$ADDRESS"; start proxy -login a:b; export HTTPS_PROXY=a:b@$PROXY CA=$(base64 -w0 idp.crt)
  with_oidc ".\"idp-issuer-url\" = \"https://\" + env.ISSUER | .\"idp-certificate-authority-data\" = env.CA" -login cli: -cert idp'
both_connect 'a user in a second file, behind a link' 'with_oidc . -login cli:; jq "{users}" kubeconfig >real; chmod 640 real; ln -s real users
  jq "del(.users)" kubeconfig >rest; KUBECONFIG=rest:users
  afterwards="[ -L users ] && [ \$(stat -c %a real) = 640 ] && ! grep -q refresh rest"'
both_connect 'the rest of the file survives' 'with_oidc . -login cli:
  jq ".users += ([\"y\", \"no\", \"0123\", \"1_000\", \"1e3\", \"0o7\", \"12:30\", \"2026-01-01\", \"~\", \"a: b\n#c \", \"=\", \"<<\"] | map({name: ., user: {password: .}}))" kubeconfig >more
  mv more kubeconfig; others() { kubectl config view --raw -o json | jq -c "del(.users[] | select(.name == \"a\"))"; }
  before=$(others); afterwards="[ \"\$(others)\" = \"\$before\" ]"'
both_fail 'a spent refresh token' 'invalid_grant: the token is spent' 'with_oidc ".\"refresh-token\" = \"gone\"" -login cli:'
both_fail 'no refresh token' 'no refresh-token' 'with_oidc "del(.\"refresh-token\")"'
both_fail 'an issuer that is not trusted' 'OIDC issuer.*not trusted' 'issue idp self "$ADDRESS"
  with_oidc ".\"idp-issuer-url\" = \"https://\" + env.ISSUER" -login cli: -cert idp'
