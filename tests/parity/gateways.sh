# What a gateway before the API server may answer.
# shellcheck disable=SC2016 # Each case is text, which is expanded when it runs.
both_connect 'a path before the API' 'behind_gateway "cluster.server += \"/k8s/c-1/?x=y\"" -prefix /k8s/c-1'
for status in 403 404 500 501 200; do
  both_connect "$status to questions that kubectl does not ask" "behind_gateway . -refuse selfsubject -status $status -saying no"
done
both_fail 'an address that is not allowed' '403 Forbidden: your address is not on the list' 'behind_gateway . -refuse / -saying "your address is not on the list"
  afterwards="! grep -E \"Role|may not\" said"'
both_fail 'a cluster that the gateway does not know' '404 Not Found.*server URL' 'behind_gateway "cluster.server += \"/k8s/c-2\"" -prefix /k8s/c-1
  afterwards="! grep \"has no\" said"'
both_fail 'a gateway that forbids port-forward' '403 Forbidden: sessions need approval' 'behind_gateway . -refuse portforward -saying "sessions need approval"'
only_kubectl 'a redirect' '307 Temporary Redirect: to /api.*follows no redirect' 'behind_gateway "cluster.server += \"/old\"" -moved /old'
both_fail 'a login page' 'such as a login page' 'behind_gateway . -refuse / -status 200 -saying "<html>"'
both_fail 'impersonation that is not allowed' 'cannot impersonate' 'kubectl create serviceaccount plain -n default >/dev/null 2>&1
  TOKEN=$(kubectl create token plain -n default); config "user.as = \"admin\""'
