package main

import (
	"net"
	"net/http"
	"path/filepath"
	"strconv"
	"time"
)

// The kubelet's defaults.
const (
	idleTimeout     = 4 * time.Hour
	creationTimeout = 30 * time.Second
)

// serveKubelet answers what the API server passes on to a node.
func serveKubelet(pods *podRunner) error {
	route := func(pattern string, serve func(*runningPod, http.ResponseWriter, *http.Request)) {
		http.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if pod := pods.find(r.PathValue("namespace"), r.PathValue("pod")); pod != nil {
				serve(pod, w, r)
			} else {
				http.Error(w, "pod does not exist", http.StatusNotFound)
			}
		})
	}
	route("/portForward/{namespace}/{pod}", pods.servePortForward)
	route("/exec/{namespace}/{pod}/{container}", (*runningPod).serveExec)
	route("/containerLogs/{namespace}/{pod}/{container}", func(pod *runningPod, w http.ResponseWriter, r *http.Request) {
		pod.output.serve(w, r)
	})
	pki := filepath.Join(*labDir, "pki")
	return http.ListenAndServeTLS(net.JoinHostPort(*address, strconv.Itoa(kubeletPort)),
		filepath.Join(pki, "server.crt"), filepath.Join(pki, "server.key"), nil)
}
