// Stand-ins for what lies between a client and a cluster: a gateway, an HTTP or SOCKS proxy, and an OIDC issuer.
// Each listens on a free port of the lab's host address, prints that address, and serves until it is ended.
package main

import (
	"crypto/tls"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
)

var (
	certificate = flag.String("cert", "", "serve TLS with NAME.crt and NAME.key")
	onlyTLS12   = flag.Bool("tls12", false, "offer nothing newer than TLS 1.2")
	cipher      = flag.Uint("cipher", 0, "the only TLS 1.2 cipher suite, by number")
	curve       = flag.Uint("curve", 0, "the only key exchange group, by number")
	onlyHTTP1   = flag.Bool("http1", false, "do not offer HTTP/2")
	needsClient = flag.Bool("client-cert", false, "refuse a client that shows no certificate")
	login       = flag.String("login", "", "USER:PASSWORD that clients must give")
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func listen(offersHTTP2 bool) (net.Listener, string) {
	listener, err := net.Listen("tcp", "10.244.0.1:0")
	check(err)
	if *certificate == "" {
		return listener, "http://" + listener.Addr().String()
	}
	pair, err := tls.LoadX509KeyPair(*certificate+".crt", *certificate+".key")
	check(err)
	config := &tls.Config{Certificates: []tls.Certificate{pair}}
	if offersHTTP2 && !*onlyHTTP1 {
		config.NextProtos = []string{"h2", "http/1.1"}
	}
	if *onlyTLS12 {
		config.MaxVersion = tls.VersionTLS12
	}
	if *cipher != 0 {
		config.CipherSuites = []uint16{uint16(*cipher)}
	}
	if *curve != 0 {
		config.CurvePreferences = []tls.CurveID{tls.CurveID(*curve)}
	}
	if *needsClient {
		config.ClientAuth = tls.RequireAnyClientCert
	}
	return tls.NewListener(listener, config), "https://" + listener.Addr().String()
}

func main() {
	role := os.Args[1]
	check(flag.CommandLine.Parse(os.Args[2:]))
	listener, url := listen(role == "gateway")
	fmt.Println(listener.Addr())
	switch role {
	case "gateway":
		check(http.Serve(listener, gateway()))
	case "proxy":
		check(http.Serve(listener, http.HandlerFunc(connectProxy)))
	case "socks":
		serveSocks(listener)
	case "issuer":
		check(http.Serve(listener, issuer(url)))
	default:
		log.Fatal("usage: standin gateway | proxy | socks | issuer [FLAG...]")
	}
}
