package main

import (
	"encoding/base64"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net/http"
	"net/url"
	"sync"
	"time"
)

var (
	clientIn   = flag.String("client-in", "header", "where the client must name itself: header or form")
	keepsToken = flag.Bool("no-rotation", false, "issue no new refresh token")
	redirects  = flag.Bool("redirect", false, "keep the discovery document at another path")
	answerForm = flag.Bool("form", false, "answer with a form, not JSON")
)

// issuer renews the refresh token `refresh-0`, and each successor once. Its ID tokens are unsigned, and so short-lived
// that the next client has to refresh again.
func issuer(base string) http.Handler {
	var lock sync.Mutex
	generation := 0
	routes := http.NewServeMux()
	discovery := "/.well-known/openid-configuration"
	if *redirects {
		routes.Handle(discovery, http.RedirectHandler("/moved", http.StatusFound))
		discovery = "/moved"
	}
	routes.HandleFunc(discovery, func(reply http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(reply).Encode(map[string]string{"issuer": base, "token_endpoint": base + "/token"})
	})
	routes.HandleFunc("POST /token", func(reply http.ResponseWriter, request *http.Request) {
		lock.Lock()
		defer lock.Unlock()
		log.Print("asked for a token")
		client, secret := request.PostFormValue("client_id"), request.PostFormValue("client_secret")
		if *clientIn == "header" {
			client, secret, _ = request.BasicAuth()
			secret, _ = url.QueryUnescape(secret)
		}
		reply.Header().Set("Content-Type", "application/json")
		if client+":"+secret != *login || request.PostFormValue("refresh_token") != fmt.Sprint("refresh-", generation) {
			reply.WriteHeader(http.StatusBadRequest)
			fmt.Fprint(reply, `{"error": "invalid_grant", "error_description": "the token is spent"}`)
			return
		}
		claims := fmt.Appendf(nil, `{"exp": %d}`, time.Now().Unix()+9)
		fields := map[string]string{"access_token": "unused", "id_token": "fresh." + base64.RawURLEncoding.EncodeToString(claims) + ".x"}
		if !*keepsToken {
			generation++
			fields["refresh_token"] = fmt.Sprint("refresh-", generation)
		}
		if !*answerForm {
			_ = json.NewEncoder(reply).Encode(fields)
			return
		}
		reply.Header().Set("Content-Type", "application/x-www-form-urlencoded")
		for name, value := range fields {
			fmt.Fprintf(reply, "%s=%s&", name, value)
		}
	})
	return routes
}
