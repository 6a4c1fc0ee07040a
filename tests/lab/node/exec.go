package main

import (
	"context"
	"io"
	"net/http"
	"time"

	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
)

// serveExec runs a command in the pod's network namespace. It gets pipes even where a terminal is asked for.
func (pod *runningPod) serveExec(w http.ResponseWriter, r *http.Request) {
	options, err := remotecommand.NewOptions(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	remotecommand.ServeExec(w, r, pod, pod.Name, "", "", r.URL.Query()["command"], options,
		idleTimeout, creationTimeout, remotecommand.SupportedStreamingProtocols)
}

func (pod *runningPod) ExecInContainer(_ context.Context, _, _, _ string, argv []string, in io.Reader,
	out, _ io.WriteCloser, _ bool, _ <-chan remotecommand.TerminalSize, _ time.Duration,
) error {
	process := pod.net.command(argv)
	process.Stdin, process.Stdout, process.Stderr, process.WaitDelay = in, out, out, time.Second
	return process.Run()
}
