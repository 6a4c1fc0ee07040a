package main

import (
	"context"
	"time"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
)

// watch keeps a store of every object of one resource, and tells the handler of each change.
//
// An informer would do, but for its backoff: after a few restarts of the API server it waits up to a minute between
// tries. No pod starts meanwhile, so a short fault would become an outage longer than argotether's hold.
func watch(api cache.Getter, resource string, kind runtime.Object, handler cache.ResourceEventHandlerFuncs) cache.Indexer {
	store := cache.NewIndexer(cache.DeletionHandlingMetaNamespaceKeyFunc, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
	queue := cache.NewDeltaFIFOWithOptions(cache.DeltaFIFOOptions{KnownObjects: store})
	source := cache.NewListWatchFromClient(api, resource, meta.NamespaceAll, fields.Everything())
	options := cache.ReflectorOptions{Backoff: &wait.Backoff{Duration: 200 * time.Millisecond}}
	go cache.NewReflectorWithOptions(source, kind, queue, options).RunWithContext(context.Background())

	apply := func(deltas any, _ bool) error {
		for _, delta := range deltas.(cache.Deltas) {
			before, isKnown, err := store.Get(delta.Object)
			must(err)
			switch {
			case delta.Type == cache.Deleted:
				must(store.Delete(delta.Object))
				handler.OnDelete(delta.Object)
			case isKnown:
				must(store.Update(delta.Object))
				handler.OnUpdate(before, delta.Object)
			default:
				must(store.Add(delta.Object))
				handler.OnAdd(delta.Object, false)
			}
		}
		return nil
	}
	go func() {
		for {
			_, err := queue.Pop(apply)
			must(err)
		}
	}()
	return store
}
