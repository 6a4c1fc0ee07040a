package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// This file keeps a pod Pending where the scheduler or the kubelet would, with the reasons that they give.

const recheck = 500 * time.Millisecond

var nodeCPU = resource.MustParse("64")

// awaitPlacement reports false if the pod is deleted before the node has room for it and its claims are bound.
func (r *podRunner) awaitPlacement(pod *runningPod) bool {
	for reported := ""; ; {
		obstacle := r.placementObstacle(pod)
		if obstacle == "" {
			return true
		}
		if obstacle != reported {
			reported = obstacle
			message := "0/1 nodes are available: " + obstacle + "."
			r.warn(pod, "FailedScheduling", message)
			r.updateStatus(pod, func(status *core.PodStatus) {
				setCondition(status, core.PodScheduled, core.PodCondition{
					Status: core.ConditionFalse, Reason: core.PodReasonUnschedulable, Message: message,
				})
			})
		}
		if !pod.pause(recheck) {
			return false
		}
	}
}

func (r *podRunner) placementObstacle(pod *runningPod) string {
	for _, volume := range pod.Spec.Volumes {
		if source := volume.PersistentVolumeClaim; source != nil {
			claim, err := r.client.CoreV1().PersistentVolumeClaims(pod.Namespace).Get(context.Background(), source.ClaimName, meta.GetOptions{})
			if errors.IsNotFound(err) {
				return fmt.Sprintf("persistentvolumeclaim %q not found", source.ClaimName)
			}
			if err != nil || claim.Status.Phase != core.ClaimBound {
				return "pod has unbound immediate PersistentVolumeClaims"
			}
		}
	}
	if pod.Spec.Containers[0].Resources.Requests.Cpu().Cmp(nodeCPU) > 0 {
		return "1 Insufficient cpu"
	}
	return ""
}

// awaitStart reports false if the pod is deleted before its container can be created.
func (r *podRunner) awaitStart(pod *runningPod) bool {
	for reported := (core.ContainerStateWaiting{}); ; {
		waiting, event := r.startObstacle(pod)
		if waiting == nil {
			return true
		}
		if *waiting != reported {
			reported = *waiting
			r.warn(pod, event.Reason, event.Message)
			r.publish(pod, core.PodPending, core.ContainerStatus{State: core.ContainerState{Waiting: waiting}})
		}
		if !pod.pause(recheck) {
			return false
		}
	}
}

// startObstacle goes in the kubelet's order: volumes, the image, the environment.
func (r *podRunner) startObstacle(pod *runningPod) (*core.ContainerStateWaiting, core.Event) {
	for _, volume := range pod.Spec.Volumes {
		if source := volume.Secret; source != nil {
			if lack := r.lackOfSecret(pod, source.SecretName, "", source.Optional); lack != "" {
				message := fmt.Sprintf("MountVolume.SetUp failed for volume %q : %s", volume.Name, lack)
				return &core.ContainerStateWaiting{Reason: "ContainerCreating"}, core.Event{Reason: "FailedMount", Message: message}
			}
		}
	}
	container := pod.Spec.Containers[0]
	// No image is ever pulled, so one of the reserved domain stands for those that cannot be.
	if strings.Contains(container.Image, ".invalid/") {
		message := fmt.Sprintf("Back-off pulling image %q", container.Image)
		return &core.ContainerStateWaiting{Reason: "ImagePullBackOff", Message: message}, core.Event{Reason: "Failed", Message: "Error: ImagePullBackOff"}
	}
	var lack string
	for _, from := range container.EnvFrom {
		if source := from.SecretRef; source != nil && lack == "" {
			lack = r.lackOfSecret(pod, source.Name, "", source.Optional)
		}
	}
	for _, variable := range container.Env {
		if from := variable.ValueFrom; from != nil && from.SecretKeyRef != nil && lack == "" {
			lack = r.lackOfSecret(pod, from.SecretKeyRef.Name, from.SecretKeyRef.Key, from.SecretKeyRef.Optional)
		}
	}
	if lack == "" {
		return nil, core.Event{}
	}
	return &core.ContainerStateWaiting{Reason: "CreateContainerConfigError", Message: lack}, core.Event{Reason: "Failed", Message: "Error: " + lack}
}

func (r *podRunner) lackOfSecret(pod *runningPod, name, key string, optional *bool) string {
	if optional != nil && *optional {
		return ""
	}
	secret, err := r.client.CoreV1().Secrets(pod.Namespace).Get(context.Background(), name, meta.GetOptions{})
	if err != nil {
		return fmt.Sprintf("secret %q not found", name)
	}
	if _, found := secret.Data[key]; key != "" && !found {
		return fmt.Sprintf("couldn't find key %s in Secret %s/%s", key, pod.Namespace, name)
	}
	return ""
}
