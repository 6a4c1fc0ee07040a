package main

import (
	"errors"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
)

// untilAnswered repeats a call for up to two minutes while the API server is away, as a kubelet would. A lost write
// would leave a pod unready or terminating for good.
func untilAnswered(call func() error) error {
	return retry.OnError(wait.Backoff{Duration: 200 * time.Millisecond, Steps: 600}, func(err error) bool {
		var answer apierrors.APIStatus
		return !errors.As(err, &answer) || answer.Status().Code >= http.StatusTooManyRequests
	}, call)
}
