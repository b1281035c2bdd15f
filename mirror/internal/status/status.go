// Package status shows mirrors to people and to Prometheus: the status page, and the metrics. Both read what the RPCs report.
package status

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/ops"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// Page returns the status page, which shows the whole cluster's mirrors whichever broker is asked.
func Page(host *broker.Host, server *ops.Server) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c, err := describe(r.Context(), host, server)
		if err != nil {
			w.Header().Set("Refresh", "2")
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		Serve(w, r, c)
	})
}

func describe(ctx context.Context, host *broker.Host, server *ops.Server) (Cluster, error) {
	var listed mirrormsg.ListMirrorsResponse
	var described mirrormsg.DescribeMirrorsResponse
	err := server.ListMirrors(ctx, new(mirrormsg.ListMirrorsRequest), &listed)
	if err == nil {
		err = server.DescribeMirrors(ctx, &mirrormsg.DescribeMirrorsRequest{History: true, Receipts: true}, &described)
	}
	image := host.Image()
	c := Cluster{ID: image.ClusterID, Broker: host.ID(), Now: time.Now(), Listed: listed.Mirrors, Described: described.Mirrors}
	for _, id := range slices.Sorted(maps.Keys(image.Brokers)) {
		b := image.Brokers[id]
		if !b.Serving() {
			c.Down = append(c.Down, id)
		}
		if listeners := slices.Sorted(maps.Keys(b.Endpoints)); id == host.ID() && len(listeners) > 0 {
			c.Address = b.Endpoints[listeners[0]]
		}
	}
	return c, err
}
