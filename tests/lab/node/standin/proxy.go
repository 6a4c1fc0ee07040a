package main

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
)

// The proxies lead only to the lab's host, whatever name they are given, since the lab has no DNS.
func splice(client net.Conn, from io.Reader, port string, success []byte) {
	defer client.Close()
	server, err := net.Dial("tcp", "10.244.0.1:"+port)
	if err != nil {
		return
	}
	defer server.Close()
	_, _ = client.Write(success)
	go func() {
		_, _ = io.Copy(server, from)
		server.Close()
	}()
	_, _ = io.Copy(client, server)
}

func connectProxy(reply http.ResponseWriter, request *http.Request) {
	wanted := "Basic " + base64.StdEncoding.EncodeToString([]byte(*login))
	_, port, _ := net.SplitHostPort(request.Host)
	switch {
	case *login != "" && request.Header.Get("Proxy-Authorization") != wanted:
		reply.WriteHeader(http.StatusProxyAuthRequired)
	case request.Method != http.MethodConnect || port == *refusedPath:
		reply.WriteHeader(http.StatusForbidden)
	default:
		client, buffered, err := http.NewResponseController(reply).Hijack()
		check(err)
		splice(client, buffered, port, []byte("HTTP/1.0 200 Connection established\r\n\r\n"))
	}
}

func serveSocks(listener net.Listener) {
	for {
		client, err := listener.Accept()
		check(err)
		go socks(client)
	}
}

func socks(client net.Conn) {
	defer client.Close()
	reader := bufio.NewReader(client)
	take := func(count byte) []byte {
		taken := make([]byte, count)
		_, _ = io.ReadFull(reader, taken)
		return taken
	}
	counted := func() []byte { return take(take(1)[0]) }
	method := byte(0)
	if *login != "" {
		method = 2
	}
	take(1)
	if !bytes.Contains(counted(), []byte{method}) {
		_, _ = client.Write([]byte{5, 0xff})
		return
	}
	_, _ = client.Write([]byte{5, method})
	if *login != "" {
		take(1)
		if string(counted())+":"+string(counted()) != *login {
			_, _ = client.Write([]byte{1, 1})
			return
		}
		_, _ = client.Write([]byte{1, 0})
	}
	if take(4)[3] == 1 {
		take(4)
	} else {
		counted()
	}
	port := take(2)
	splice(client, reader, fmt.Sprint(int(port[0])<<8|int(port[1])), []byte{5, 0, 0, 1, 0, 0, 0, 0, 0, 0})
}
