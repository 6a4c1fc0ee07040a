# HTTP, HTTPS and SOCKS proxies. Only a proxy can resolve the name that the server has here.
# shellcheck disable=SC2016 # Each case is text, which is expanded when it runs.
by_name() { # [PROXY-URL]
  URL=${1:-} config 'cluster += {server: "https://kubernetes.default.svc:6443", "proxy-url": env.URL}'
}
both_connect 'proxy-url' 'start proxy; by_name "http://$PROXY"'
both_connect 'proxy-url outranks NO_PROXY' 'start proxy; by_name "http://$PROXY/"; export NO_PROXY="*"'
both_connect 'a variable in small letters, without a scheme' 'start proxy; by_name; export https_proxy=$PROXY'
both_connect 'a scheme in capitals' 'start proxy; by_name; export HTTPS_PROXY=HTTP://$PROXY'
both_connect 'an @ in the login' 'start proxy -login "me@corp.test:p@ss"; by_name; export HTTPS_PROXY=http://me@corp.test:p@ss@$PROXY'
both_connect 'punctuation in the password' 'start proxy -login "me:a:b!&(*+,;="; by_name "http://me:a:b!&(*+,;=@$PROXY"'
both_connect 'an escaped login' 'start proxy -login "CORP\\mé:a/#b"; by_name "http://CORP%5Cm%C3%A9:a%2F%23b@$PROXY"'
only_argotether 'a user without a password' 'start proxy -login "me:"; by_name "http://me@$PROXY"'
both_connect 'SOCKS' 'start socks; by_name "socks5://$SOCKS"'
both_connect 'SOCKS with a login' 'start socks -login "me:p@ss"; by_name "socks5://me:p%40ss@$SOCKS"'
both_connect 'SOCKS with a login that it does not want' 'start socks; by_name "socks5://me:word@$SOCKS"'
both_connect 'HTTPS, under the authority of the cluster' 'issue server "$PKI/ca" "$ADDRESS"; start proxy -cert server; by_name "https://$PROXY"'
both_connect 'HTTPS, wanting the client certificate' 'issue server "$PKI/ca" "$ADDRESS"; start proxy -cert server -client-cert
  as_client prime256v1; export HTTPS_PROXY=https://$PROXY'
both_connect 'HTTPS, unverified' 'issue server self ""; start proxy -cert server
  config "cluster = {server: \"https://a.test:6443\", \"insecure-skip-tls-verify\": true, \"proxy-url\": (\"https://\" + env.PROXY)}"'
for list in '10.0.0.0/8' 'other, 10.244.0.1' '10.244.0.1:6443' '*'; do
  both_connect "NO_PROXY=$list" "export HTTPS_PROXY=http://10.244.0.1:1 NO_PROXY='$list'"
done
both_connect 'NO_PROXY with a dot spares only subdomains' 'start proxy; by_name; export HTTPS_PROXY=$PROXY NO_PROXY=.kubernetes.default.svc'
both_connect 'HTTP_PROXY is not for HTTPS' 'export HTTP_PROXY=http://10.244.0.1:1'
both_fail 'a wrong password' 'proxy-url names, asks for a login' 'start proxy -login me:right; by_name "http://me:wrong@$PROXY"'
both_fail 'a wrong SOCKS password' 'asks for a login' 'start socks -login me:right; by_name "socks5://me:wrong@$SOCKS"'
both_fail 'a port that the proxy forbids' 'does not allow a connection.*403' 'start proxy -refuse 6443; by_name "http://$PROXY"'
both_fail 'HTTPS, under an unknown authority' 'the proxy 10.244.0.1.*not trusted' 'issue server self "$ADDRESS"; start proxy -cert server; by_name "https://$PROXY"'
both_fail 'a variable that is no URL' 'HTTPS_PROXY is not' 'export HTTPS_PROXY="a b"'
only_argotether 'a password that is not escaped' 'start proxy -login "me:a/#b"; by_name "http://me:a/#b@$PROXY"'
