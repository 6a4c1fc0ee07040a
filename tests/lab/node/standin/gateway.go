package main

import (
	"crypto/tls"
	"crypto/x509"
	"flag"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
)

var (
	authorization = flag.String("authorization", "", "what the Authorization header must begin with")
	prefix        = flag.String("prefix", "", "the path before the API")
	refusedPath   = flag.String("refuse", "", "refuse every path that contains this")
	refusedStatus = flag.Int("status", http.StatusForbidden, "the status of that refusal")
	refusedBody   = flag.String("saying", "", "the body of that refusal")
	oldPrefix     = flag.String("moved", "", "redirect paths that begin with this to the rest of them")
)

// gateway checks the client itself, and then acts as the lab's administrator.
func gateway() http.Handler {
	pki := os.Getenv("LAB_DIR") + "/pki/"
	admin, err := tls.LoadX509KeyPair(pki+"admin.crt", pki+"admin.key")
	check(err)
	authority, err := os.ReadFile(pki + "ca.crt")
	check(err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "https", Host: "10.244.0.1:6443"})
	proxy.Transport = &http.Transport{TLSClientConfig: &tls.Config{Certificates: []tls.Certificate{admin}, RootCAs: roots}}
	proxy.FlushInterval = -1
	return http.StripPrefix(*prefix, http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		switch {
		case !strings.HasPrefix(request.Header.Get("Authorization"), *authorization):
			http.Error(reply, "Unauthorized", http.StatusUnauthorized)
		case *oldPrefix != "" && strings.HasPrefix(request.URL.Path, *oldPrefix):
			http.Redirect(reply, request, strings.TrimPrefix(request.URL.RequestURI(), *oldPrefix), http.StatusTemporaryRedirect)
		case *refusedPath != "" && strings.Contains(request.URL.Path, *refusedPath):
			reply.WriteHeader(*refusedStatus)
			_, _ = io.WriteString(reply, *refusedBody)
		default:
			request.Header.Del("Authorization")
			proxy.ServeHTTP(reply, request)
		}
	}))
}
